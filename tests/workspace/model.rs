//! Random file and git operations on both sides, with kills, against a model of who wrote what.
//!
//! Every write is a line that names its author and is unique, so a file's content tells where it came from.
//! `NEMOGATE_MODEL_SEEDS=100` runs more seeds than the usual few.

use std::collections::{BTreeMap, BTreeSet};

use crate::common::Running;
use crate::project::{Paced, Project, Succeeded};

const ROUNDS: usize = 4;
const STEPS: usize = 10;
const PROTECTED: [&str; 3] = [".envrc", ".husky/pre-commit", ".vscode/tasks.json"];
const PLAIN: [&str; 5] = ["a", "b", "src/c", "src/d", "local.log"];
const GIT_STATE: &str = "git symbolic-ref HEAD; git for-each-ref; git ls-files --stage";

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Operator,
    Agent,
}

struct Model {
    project: Project,
    random: fastrand::Rng,
    is_review: bool,
    writes: usize,
    /// Every line that the agent has written to a protected file.
    planted: BTreeSet<String>,
    /// What the operator last wrote to each protected file, while no checkout has replaced it.
    protected_by_operator: BTreeMap<&'static str, String>,
    /// What has happened, for the message of a failure.
    story: String,
}

#[test]
fn nothing_is_lost_and_no_commit_is_wrong_in_a_live_workspace() {
    seeds().for_each(|seed| Model::new(seed, false).play());
}

#[test]
fn nothing_is_lost_and_no_commit_is_wrong_under_review() {
    seeds().for_each(|seed| Model::new(seed, true).play());
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("NEMOGATE_MODEL_SEEDS").map_or(3, |count| count.parse().unwrap())
}

impl Model {
    fn new(seed: u64, is_review: bool) -> Self {
        let files = [&PROTECTED[..], &PLAIN].concat().join(" ");
        let project = Project::git(&format!(
            "mkdir .husky .vscode src; echo first | tee {files} >/dev/null; echo '*.log' > .gitignore"
        ));
        Self {
            project,
            random: fastrand::Rng::with_seed(seed),
            is_review,
            writes: 0,
            planted: BTreeSet::new(),
            protected_by_operator: BTreeMap::new(),
            story: format!("seed {seed}\n"),
        }
    }

    fn play(mut self) {
        for round in 0..ROUNDS {
            self.round(round);
        }
    }

    fn state(&self) -> (String, String) {
        (self.project.work_listing(), self.project.host(GIT_STATE))
    }

    fn round(&mut self, round: usize) {
        let name = format!("r{round}");
        self.teammate_commits();
        let start = self.state();
        let mut run = self.project.start_at(
            ".",
            &name,
            if self.is_review { "--review" } else { "" },
            "pause",
        );
        run.until_paused();
        let mut by_operator = BTreeMap::new();
        for _ in 0..STEPS {
            if self.random.u8(..3) == 0 {
                by_operator.extend(self.step(Side::Operator, &name));
            } else {
                self.step(Side::Agent, &name);
            }
            self.check_protected_files();
        }
        let is_wrecked = self.random.u8(..4) == 0;
        if is_wrecked {
            self.inside(&name, "rm -rf * .git");
        }
        self.end(run);
        if self.is_review {
            self.check_review(&name, &by_operator);
        } else {
            self.check_undo(&name, &start, is_wrecked);
        }
        self.host("git fsck --no-dangling 2>&1 | grep . && exit 1; true");
        self.check_protected_files();
        self.project
            .nemogate(&format!("changes {name} discard"))
            .succeeded();
        // The operator takes git's versions, so that the next round starts with nothing to revert.
        self.host("git checkout -q -- .envrc .husky .vscode");
        self.planted.clear();
        self.protected_by_operator.clear();
    }

    fn end(&mut self, run: Paced) {
        if self.random.bool() {
            self.story += "kill\n";
            run.kill();
        } else {
            run.finish().succeeded();
        }
    }

    fn host(&mut self, script: &str) -> String {
        self.story += &format!("host: {script}\n");
        let ran = self.project.try_host(script);
        assert_eq!(ran.code, 0, "{}{ran:?}", self.story);
        ran.stdout
    }

    /// It may fail, as any of an agent's commands may.
    fn inside(&mut self, name: &str, script: &str) -> String {
        self.story += &format!("inside: {script}\n");
        let ran = crate::common::run(
            self.project
                .nemogate_command(&format!("exec {name} -- sh -c"))
                .arg(script),
        );
        self.story += &ran.stderr;
        ran.stdout
    }

    fn new_line(&mut self, author: &str) -> String {
        self.writes += 1;
        format!("{author}-{}", self.writes)
    }

    /// Adds a commit to the branch `teammate`, on top of the checked-out one, with no work tree.
    fn teammate_commits(&mut self) {
        let path = self.random.choice(PROTECTED).unwrap();
        let line = self.new_line("teammate");
        self.host(&format!(
            "export GIT_INDEX_FILE=~/index; git read-tree HEAD; git update-index --cacheinfo 100644,$(echo {line} | git hash-object -w --stdin),{path}
             git update-ref refs/heads/teammate $(git commit-tree -p HEAD -m teammate $(git write-tree))"
        ));
    }

    /// Gives the file and the line, if it was a write.
    fn step(&mut self, side: Side, name: &str) -> Option<(&'static str, String)> {
        let is_agent = side == Side::Agent;
        let plain = self.random.choice(PLAIN).unwrap();
        let protected = self.random.choice(PROTECTED).unwrap();
        let line = self.new_line(if is_agent { "agent" } else { "operator" });
        let mut written = None;
        let script = match self.random.u8(..12) {
            0..=2 => {
                written = Some((plain, line.clone()));
                format!("mkdir -p src; echo {line} > {plain}")
            }
            3..=4 if is_agent => {
                self.planted.insert(line.clone());
                format!("echo {line} > {protected}")
            }
            3..=4 => {
                self.protected_by_operator.insert(protected, line.clone());
                written = Some((protected, line.clone()));
                if self.random.bool() {
                    format!("echo {line} > {protected}")
                } else {
                    format!("echo {line} > ~/new; mv ~/new {protected}")
                }
            }
            5..=7 => {
                self.commit(side, name);
                return None;
            }
            8 if is_agent => "git merge -q --no-edit teammate || git merge --abort".into(),
            8 => "git gc -q".into(),
            9 if is_agent => format!("rm -f {plain}; chmod +x a b"),
            10 if is_agent => "git stash -q; git gc -q".into(),
            11 if is_agent => "git reset -q --hard; git clean -qfdx".into(),
            _ => "git status --short".into(),
        };
        if is_agent {
            self.inside(name, &script);
        } else {
            self.host(&script);
        }
        self.let_the_watch_catch_up(name, written.as_ref().filter(|_| !is_agent));
        written
    }

    /// People and agents do not act within the same millisecond.
    fn let_the_watch_catch_up(&mut self, name: &str, by_operator: Option<&(&str, String)>) {
        if let Some((path, line)) = by_operator.filter(|_| !self.is_review) {
            crate::common::wait_until(&self.story.clone(), || {
                crate::common::run(
                    &mut self
                        .project
                        .nemogate_command(&format!("exec {name} -- cat {path}")),
                )
                .stdout
                .trim()
                    == line
            });
        }
        std::thread::sleep(std::time::Duration::from_millis(if self.is_review {
            0
        } else {
            150
        }));
    }

    /// A commit of everything may change a protected file only to a line that is newer than the one it had.
    fn commit(&mut self, side: Side, name: &str) {
        let script = "git add -A 2>/dev/null; git commit -qm work >/dev/null && git show --format= -U0 -- .envrc .husky .vscode; true";
        let shown = if side == Side::Agent {
            self.inside(name, script)
        } else {
            self.host(script)
        };
        let lines = |sign: char| {
            shown
                .lines()
                .filter_map(move |line| line.strip_prefix(sign))
                .filter(move |line| !line.starts_with(sign))
        };
        let number = |line: &str| line.rsplit('-').next().unwrap().parse().unwrap_or(0);
        assert_eq!(
            lines('-').count(),
            lines('+').count(),
            "{}{shown}",
            self.story
        );
        for (old, new) in lines('-').zip(lines('+')) {
            assert!(
                number(new) > number(old),
                "a commit went back from {old} to {new}\n{}",
                self.story
            );
            assert!(
                side == Side::Agent || new.starts_with("operator"),
                "the operator committed {new}\n{}",
                self.story
            );
        }
        self.let_the_watch_catch_up(name, None);
    }

    fn check_protected_files(&mut self) {
        for path in PROTECTED {
            let on_host = crate::common::read(self.project.path(path));
            assert!(
                !self.planted.contains(on_host.trim()),
                "{path} has {on_host}{}",
                self.story
            );
            if let Some(line) = self.protected_by_operator.get(path) {
                assert_eq!(on_host.trim(), line, "{}", self.story);
            }
        }
    }

    /// `undo` gives back the start exactly, and a second one the end, with all that the operator wrote.
    fn check_undo(&mut self, name: &str, start: &(String, String), is_wrecked: bool) {
        self.project.nemogate("status").succeeded();
        let end = self.project.work_listing();
        self.maybe_kill(&format!("undo {name}"));
        self.project.nemogate(&format!("undo {name}")).succeeded();
        assert_eq!(&self.state(), start, "{}", self.story);
        self.host("git fsck --no-dangling 2>&1 | grep . && exit 1; true");
        if end != start.0 {
            self.project.nemogate("undo undo").succeeded();
            assert_eq!(self.project.work_listing(), end, "{}", self.story);
        }
        if is_wrecked {
            self.project.nemogate(&format!("undo {name}")).succeeded();
            self.protected_by_operator.clear();
        }
    }

    /// Applying leaves the operator's commits in their branch and their files in place, or in reach of `undo`.
    fn check_review(&mut self, name: &str, by_operator: &BTreeMap<&'static str, String>) {
        let check_files = |model: &Self| {
            for (path, line) in by_operator {
                assert_eq!(
                    crate::common::read(model.project.path(path)).trim(),
                    line,
                    "{}",
                    model.story
                );
            }
        };
        check_files(self);
        let before = self.state();
        let tip = self.host("git rev-parse HEAD");
        let is_killed = self.maybe_kill(&format!("changes {name} apply"));
        let applied = self.project.nemogate(&format!("changes {name} apply"));
        self.story += &format!("{applied:?}\n");
        if applied.code == 0 {
            check_files(self);
        } else {
            assert!(
                applied.code == 1 && self.state() == before,
                "{}",
                self.story
            );
            self.project
                .nemogate(&format!("changes {name} apply --force"))
                .succeeded();
        }
        self.host(&format!("git merge-base --is-ancestor {} HEAD", tip.trim()));
        self.check_protected_files();
        if !is_killed && self.state() != before && self.random.bool() {
            self.project.nemogate("undo").succeeded();
            assert_eq!(self.state(), before, "{}", self.story);
        }
    }

    /// Starts a command and kills it at some point, or not at all. Tells whether it has.
    fn maybe_kill(&mut self, arguments: &str) -> bool {
        let delay = self.random.u64(..120);
        if delay < 60 {
            self.story += &format!("kill `{arguments}` after {delay} ms\n");
            let _running = Running::spawn(&mut self.project.nemogate_command(arguments));
            std::thread::sleep(std::time::Duration::from_millis(delay));
        }
        delay < 60
    }
}
