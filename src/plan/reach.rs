//! What a path comes to inside: the one answer behind `plan --why` and the action rail.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Plan;
use crate::policy::credential::Credential;
use crate::policy::{Decision, Remedy, RuleName};
use crate::resolve::{Found, resolve_with};
use crate::sandbox::step::{Access, Action, Step};
use crate::sync::lock;
use crate::text::{self, OsText};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// The host's own file, with this access.
    Granted(Access),
    /// Writable, but not the host's: the private home, `/tmp` or a copy-on-write folder.
    Private,
    /// Read-only, and made for the sandbox.
    Generated,
    /// It appears empty.
    Hidden,
    /// Nothing is there, and nothing can be made there.
    Absent,
}

pub struct Reach<'a> {
    /// The path with its links followed, as they are inside.
    pub real: PathBuf,
    pub standing: Standing,
    pub step: Option<&'a Step>,
    pub covered: Option<Covered>,
}

/// Why the workspace guard gives the sandbox a private version of a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Covered {
    Protected,
    Secret,
}

impl Covered {
    pub fn label(self) -> &'static str {
        match self {
            Self::Protected => "private layer",
            Self::Secret => "hidden",
        }
    }

    pub fn why(self) -> &'static str {
        match self {
            Self::Protected => "the host would run this, so a change to it is held",
            Self::Secret => "an untracked secret",
        }
    }
}

impl Plan {
    /// A relative path starts from the command's folder, and `~` is the home.
    pub fn reach(&self, path: &Path) -> Reach<'_> {
        let path = match (path.strip_prefix("~"), self.command.env.get("HOME")) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.command.cwd.join(path),
        };
        let look = |at: &Path| {
            Ok(match self.step_over(at).map(|step| &step.action) {
                Some(Action::Link { target }) => Found::Link(target.to_path_buf()),
                Some(Action::Processes) => Found::Plain,
                Some(action) if action.shows_host() => {
                    at.read_link().map_or(Found::Plain, Found::Link)
                }
                _ => Found::Plain,
            })
        };
        let real = resolve_with(&path, look).map_or(path, |resolved| resolved.real);
        let step = self.step_over(&real);
        let covers = lock(&self.covered);
        let covered = real
            .ancestors()
            .find_map(|above| covers.get(above).copied());
        let standing = match step.map(|step| &step.action) {
            _ if self.request.unsandboxed => Standing::Granted(Access::Write),
            Some(Action::Empty) => Standing::Hidden,
            _ if covered == Some(Covered::Secret) => Standing::Hidden,
            _ if covered == Some(Covered::Protected) => Standing::Private,
            None | Some(Action::Scaffold | Action::Link { .. }) => Standing::Absent,
            Some(Action::File(_) | Action::Processes) => Standing::Generated,
            Some(action @ (Action::Bind { .. } | Action::Pin { .. } | Action::Device)) => {
                Standing::Granted(action.access())
            }
            Some(_) => Standing::Private,
        };
        Reach {
            real,
            standing,
            step,
            covered,
        }
    }

    /// Why a write to an absolute path would fail inside, if it would.
    pub fn refuse_write(&self, path: &Path, makes_folder: bool) -> Option<Decision> {
        let reach = self.reach(path);
        let works = match reach.standing {
            Standing::Private => true,
            // Where the sandbox has a copy of its own, it may write that.
            Standing::Hidden => reach.covered.is_some(),
            Standing::Granted(_) => makes_folder && reach.real.is_dir(),
            Standing::Generated | Standing::Absent => false,
        };
        let decision = reach.explain(Access::Write);
        (!works && !decision.is_allowed()).then_some(decision)
    }

    /// The command's `HOME`.
    pub fn home_inside(&self) -> &Path {
        let home = self.command.env.get("HOME");
        home.map_or(Path::new("/"), |home| home)
    }

    /// The secrets that the workspace guard hides at present.
    pub fn covered_secrets(&self) -> Vec<PathBuf> {
        let covered = lock(&self.covered);
        let secrets = covered
            .iter()
            .filter(|(_, covered)| **covered == Covered::Secret);
        secrets.map(|(path, _)| path.clone()).collect()
    }

    /// Whether the sandbox can read a credential. Only those held at launch were kept out.
    pub fn exposes(&self, credential: &Credential) -> bool {
        match (&credential.file, &credential.env) {
            (Some(file), _) => {
                let reach = self.reach(file);
                matches!(reach.standing, Standing::Granted(_))
                    || reach.step.is_some_and(|step| step.action.shows_host())
            }
            (_, Some(name)) if credential.command.is_empty() => self
                .command
                .environment()
                .get(name)
                .is_some_and(|inside| Some(&inside.0) == std::env::var_os(name).as_ref()),
            _ => false,
        }
    }

    fn step_over(&self, path: &Path) -> Option<&Step> {
        let at = |folder: &Path| {
            self.steps
                .binary_search_by(|step| (*step.path).cmp(folder))
                .ok()
        };
        path.ancestors()
            .find_map(at)
            .map(|index| &self.steps[index])
    }
}

impl Reach<'_> {
    /// Whether the host's file at this path can be used so, by which rule, and which flag changes that.
    pub fn explain(&self, wanted: Access) -> Decision {
        let why = self
            .covered
            .map(Covered::why)
            .or(self.step.map(|step| &*step.why))
            .unwrap_or("no rule");
        let rule = RuleName::Given(why.into());
        let (path, word) = (OsText::from(&self.real), text::shell_word(&self.real));
        let grant = match wanted {
            _ if self.real.starts_with("/dev") && !self.real.starts_with("/dev/shm") => {
                format!("--device {word}")
            }
            Access::Read => format!("--read {word}"),
            Access::Write => format!("--write {word}"),
        };
        match (self.standing, self.step.map(|step| &step.action)) {
            (Standing::Granted(Access::Write), _) => {
                Decision::allow(rule, format!("{path} is writable"))
            }
            (Standing::Granted(_), _) if wanted == Access::Read => {
                Decision::allow(rule, format!("{path} is readable"))
            }
            (Standing::Granted(_), Some(Action::Pin { .. })) => {
                Decision::deny(rule, format!("{path} is kept read-only"))
            }
            (Standing::Granted(_), _) => Decision::deny(rule, format!("{path} is read-only"))
                .with_remedy(Remedy::Flag(grant)),
            (
                Standing::Private,
                Some(Action::Overlay { .. } | Action::Cache { .. } | Action::Review { .. }),
            ) => Decision::allow(
                rule,
                format!("{path} is copy-on-write: the host's file does not change"),
            ),
            (Standing::Private, _) if self.covered.is_some() => Decision::allow(
                rule,
                format!("{path} is in the private layer: the host's file does not change"),
            ),
            (Standing::Hidden, _) if self.covered.is_some() => {
                Decision::deny(rule, format!("the secrets in {path} are hidden"))
                    .with_remedy(Remedy::Flag(format!("--reveal {word}")))
            }
            (Standing::Private, _) => Decision::deny(
                rule,
                format!("{path} is in a private folder, where the host's files are not"),
            )
            .with_remedy(Remedy::Flag(grant)),
            (Standing::Generated, _) => {
                Decision::deny(rule, format!("{path} is the sandbox's own, and read-only"))
            }
            (Standing::Hidden, _) if why == super::hidden::OWN_STATE => {
                Decision::deny(rule, format!("{path} is never visible"))
            }
            (Standing::Hidden, _) => Decision::deny(rule, format!("{path} appears empty"))
                .with_remedy(Remedy::Flag(format!("--reveal {word}"))),
            (Standing::Absent, _) => Decision::deny(
                RuleName::Given("no rule".into()),
                format!("{path} is not granted"),
            )
            .with_remedy(Remedy::Flag(grant)),
        }
    }
}
