//! What well-known programs do with their arguments. Any other program is left to the kernel and
//! the gateway, which need no such knowledge.

use super::effects::Use;
use super::tools::among;

pub enum Does<'a> {
    Path(Use, &'a str),
    /// A URL, or a host with the port that the program would use.
    Reach(&'a str, u16),
    Run(&'a [String]),
    Script(String),
    /// Runs its standard input as a script.
    ScriptFromInput,
    ChangeFolder(&'a str),
    PushFolder,
    PopFolder,
}

/// Programs that run the rest of their line: the options that take a value, and the operands before the command.
const WRAPPERS: [(&str, &str, usize); 12] = [
    ("sudo doas", "-u -g -C -D -h -p --user --group --chdir", 0),
    ("env", "-u -C --unset --chdir", 0),
    ("nohup setsid builtin busybox", "", 0),
    ("command", "", 0),
    ("exec", "-a", 0),
    ("time", "-f -o", 0),
    ("nice ionice", "-n -c --adjustment --class", 0),
    ("stdbuf", "-i -o -e", 0),
    ("watch", "-n", 0),
    ("timeout", "-s -k --signal --kill-after", 1),
    ("flock taskset", "-w", 1),
    (
        "xargs",
        "-I -n -P -d -a -L -s -E --max-args --max-procs --delimiter --arg-file",
        0,
    ),
];

const CURL_VALUES: &str = "-A -b -c -C -d -D -e -E -F -H -K -m -o -r -T -u -U -w -x -X -y -Y -z --data --data-raw \
    --data-binary --data-urlencode --json --form --header --output --upload-file --user --user-agent --referer \
    --request --write-out --cookie --cookie-jar --cacert --cert --key --max-time --connect-timeout --retry --resolve \
    --unix-socket --dump-header --config --proxy --output-dir --proto --limit-rate --retry-delay";
const WGET_VALUES: &str =
    "-O -o -P -i -t -T -U -e -a --header --post-data --post-file --user-agent --output-document";
const SSH_VALUES: &str = "-b -c -D -E -e -F -I -i -J -L -l -m -O -o -p -P -Q -R -S -W -w";

/// A command line, sorted by the usual conventions.
struct Line<'a> {
    /// With its value, or an empty one.
    options: Vec<(&'a str, &'a str)>,
    operands: Vec<&'a str>,
}

impl<'a> Line<'a> {
    fn new(arguments: &'a [String], with_value: &str) -> Self {
        let (mut line, mut words) = (
            Self {
                options: Vec::new(),
                operands: Vec::new(),
            },
            arguments.iter(),
        );
        while let Some(word) = words.next() {
            // In `-fsSLo FILE`, the last letter takes the value.
            let last = with_value.split(' ').find(|option| {
                let cluster = word.starts_with('-')
                    && word[1..].bytes().all(|byte| byte.is_ascii_alphabetic());
                *option == word || (cluster && option.len() == 2 && word.ends_with(&option[1..]))
            });
            match (word.as_str(), last) {
                ("--", _) => line.operands.extend(words.by_ref().map(String::as_str)),
                (_, Some(option)) if !option.is_empty() => {
                    let named = if option.len() == 2 {
                        &word[word.len() - 1..]
                    } else {
                        word.trim_start_matches('-')
                    };
                    line.options
                        .push((named, words.next().map_or("", String::as_str)));
                }
                (word, _) if word.starts_with('-') && word != "-" => {
                    let option = word.trim_start_matches('-');
                    line.options
                        .push(option.split_once('=').unwrap_or((option, "")));
                }
                (word, _) => line.operands.push(word),
            }
        }
        line
    }

    /// The values of the options with these names, which are written without dashes.
    fn values(&self, names: &'static str) -> impl Iterator<Item = &'a str> {
        self.options
            .iter()
            .filter(move |(name, _)| among(names, name))
            .map(|&(_, value)| value)
    }

    fn has(&self, names: &'static str) -> bool {
        self.values(names).next().is_some()
    }

    fn port(&self, names: &'static str, usual: u16) -> u16 {
        self.values(names)
            .find_map(|port| port.parse().ok())
            .unwrap_or(usual)
    }
}

fn paths<'a>(how: Use, paths: impl IntoIterator<Item = &'a str>) -> impl Iterator<Item = Does<'a>> {
    paths
        .into_iter()
        .filter(|path| *path != "-")
        .map(move |path| Does::Path(how, path))
}

pub fn read<'a>(program: &str, arguments: &'a [String]) -> Vec<Does<'a>> {
    if let Some((_, with_value, operands)) =
        WRAPPERS.iter().find(|(names, ..)| among(names, program))
    {
        let only_looks =
            program == "command" && arguments.first().is_some_and(|first| among("-v -V", first));
        return if only_looks {
            Vec::new()
        } else {
            vec![Does::Run(wrapped(arguments, with_value, *operands))]
        };
    }
    let line = |with_value| Line::new(arguments, with_value);
    let all = |how, with_value, skip| {
        paths(how, line(with_value).operands.into_iter().skip(skip)).collect()
    };
    match program {
        "sh" | "bash" | "zsh" | "dash" | "ksh" | "ash" => {
            shell(&line("-o -O +o +O --rcfile --init-file"))
        }
        "source" | "." if arguments == ["/dev/stdin"] => vec![Does::ScriptFromInput],
        "eval" => vec![Does::Script(
            arguments
                .strip_prefix(&["--".to_owned()])
                .unwrap_or(arguments)
                .join(" "),
        )],
        "trap" => line("")
            .operands
            .iter()
            .take(1)
            .map(|script| Does::Script((*script).into()))
            .collect(),
        "cd" => vec![Does::ChangeFolder(
            line("").operands.first().unwrap_or(&"~"),
        )],
        "pushd" => vec![
            Does::PushFolder,
            Does::ChangeFolder(line("").operands.first().unwrap_or(&"-")),
        ],
        "popd" => vec![Does::PopFolder],
        "cat" | "tac" | "less" | "more" | "nl" | "base64" | "xxd" | "od" | "strings"
        | "hexdump" => all(Use::Read, "", 0),
        "head" | "tail" => all(Use::Read, "-n -c", 0),
        "grep" | "egrep" => all(Use::Search, "-A -B -C -m --include --exclude", 1),
        "rg" => all(Use::Search, "-A -B -C -m -g -t --glob", 1),
        "awk" => all(Use::Search, "-F -v", 1),
        "rm" | "rmdir" | "unlink" | "tee" => all(Use::Write, "", 0),
        "touch" | "truncate" | "shred" => {
            all(Use::Write, "-d -t -r -s -n --date --reference --size", 0)
        }
        "mkdir" => all(Use::MakeFolder, "-m", 0),
        "chmod" | "chown" | "chgrp" => all(Use::Write, "", 1),
        "cp" | "mv" | "ln" | "install" | "scp" | "rsync" => copy(program, arguments),
        "sed" => sed(&line("-e -f --expression --file")),
        "dd" => {
            let named = |key| {
                arguments
                    .iter()
                    .filter_map(move |word| word.strip_prefix(key))
            };
            paths(Use::Read, named("if="))
                .chain(paths(Use::Write, named("of=")))
                .collect()
        }
        "tar" | "zip" => all(Use::Search, "-C --exclude", 0),
        "curl" => fetch(&line(CURL_VALUES), "o output D dump-header c cookie-jar"),
        "wget" => fetch(&line(WGET_VALUES), "O output-document o P"),
        "ssh" | "sftp" => {
            let line = line(SSH_VALUES);
            line.operands
                .iter()
                .take(1)
                .map(|host| Does::Reach(host, line.port("p P", 22)))
                .collect()
        }
        "nc" | "ncat" | "netcat" | "telnet" => match line("-w -p -s -e -c -q -i").operands[..] {
            [host, port] if let Ok(port) = port.parse() => vec![Does::Reach(host, port)],
            _ => Vec::new(),
        },
        "git" => match &line("-C -c -b -o").operands[..] {
            ["clone" | "fetch" | "pull" | "push" | "ls-remote", rest @ ..] => {
                let by_ssh = |word: &str| {
                    word.split_once('@')
                        .and_then(|(_, place)| remote(place))
                        .is_some()
                };
                let remotes = rest
                    .iter()
                    .filter(|word| word.contains("://") || by_ssh(word));
                remotes
                    .take(1)
                    .filter_map(|word| remote(word))
                    .map(|host| Does::Reach(host, 22))
                    .collect()
            }
            _ => Vec::new(),
        },
        "find" => find(arguments),
        _ => Vec::new(),
    }
}

fn find(arguments: &[String]) -> Vec<Does<'_>> {
    let roots = arguments
        .iter()
        .take_while(|word| !word.starts_with(['-', '(', '!']));
    let after_exec = arguments
        .split(|word| among("-exec -execdir -ok", word))
        .skip(1);
    let commands = after_exec.filter_map(|rest| rest.split(|word| among("; +", word)).next());
    paths(Use::Search, roots.map(String::as_str))
        .chain(commands.map(Does::Run))
        .collect()
}

fn wrapped<'a>(mut words: &'a [String], with_value: &str, mut operands: usize) -> &'a [String] {
    while let Some((first, rest)) = words.split_first() {
        // In `-rn 1`, the last letter takes the value.
        let is_cluster =
            first.starts_with('-') && first[1..].bytes().all(|byte| byte.is_ascii_alphanumeric());
        let ends_cluster = |option: &str| {
            is_cluster
                && option.len() == 2
                && first[1..].find(&option[1..]) == first.len().checked_sub(2)
        };
        if among(with_value, first) || with_value.split(' ').any(ends_cluster) {
            words = rest.get(1..).unwrap_or_default();
        } else if first.starts_with('-') || first.contains('=') {
            words = rest;
        } else if operands > 0 {
            (words, operands) = (rest, operands - 1);
        } else {
            break;
        }
    }
    words
}

fn shell<'a>(line: &Line<'a>) -> Vec<Does<'a>> {
    let has_script = line
        .options
        .iter()
        .any(|(letters, _)| letters.contains('c') && !among("norc rcfile restricted", letters));
    match line.operands.iter().find(|word| !word.starts_with('+')) {
        Some(script) if has_script => vec![Does::Script((*script).into())],
        Some(file) if !among("- /dev/stdin", file) && !line.has("s") => Vec::new(),
        _ => vec![Does::ScriptFromInput],
    }
}

/// The URL, or the host of `host:path`.
fn remote(word: &str) -> Option<&str> {
    let host = word
        .split_once(':')
        .map(|(host, _)| host)
        .filter(|host| !host.contains('/'));
    if word.contains("://") {
        Some(word)
    } else {
        host
    }
}

fn copy<'a>(program: &str, arguments: &'a [String]) -> Vec<Does<'a>> {
    let (with_value, crosses) = match program {
        "scp" => ("-P -i -o -F -J", true),
        "rsync" => (
            "-e --exclude --include --filter --exclude-from --include-from --files-from",
            true,
        ),
        _ => ("-t -m -o -g -S", false),
    };
    let line = Line::new(arguments, with_value);
    let mut sources = line.operands.clone();
    let target = line
        .values("t target-directory")
        .next()
        .or_else(|| sources.pop_if(|_| line.operands.len() > 1));
    let on_source = if program == "mv" {
        Use::Write
    } else {
        Use::Search
    };
    let sources = sources
        .into_iter()
        .filter(|_| program != "ln")
        .map(|source| (on_source, source));
    let place = |(how, word)| match remote(word).filter(|_| crosses) {
        Some(host) => Does::Reach(host, line.port("P", 22)),
        None => Does::Path(how, word),
    };
    sources
        .chain(target.map(|target| (Use::Write, target)))
        .map(place)
        .collect()
}

fn sed<'a>(line: &Line<'a>) -> Vec<Does<'a>> {
    let in_place = line
        .options
        .iter()
        .any(|(name, _)| name.trim_start_matches(['E', 'r', 'n']).starts_with('i'));
    let files = line
        .operands
        .iter()
        .filter(|word| !word.is_empty())
        .skip((!line.has("e f expression file")).into());
    paths(
        if in_place { Use::Write } else { Use::Read },
        files.copied(),
    )
    .collect()
}

fn fetch<'a>(line: &Line<'a>, outputs: &'static str) -> Vec<Does<'a>> {
    let bodies = line.values("d data data-binary json F form");
    let sent = bodies.filter_map(|body| {
        body.strip_prefix('@')
            .or(body.split_once("=@").map(|(_, file)| file))
    });
    let is_address = |word: &&str| {
        word.contains("://")
            || word
                .split('/')
                .next()
                .is_some_and(|host| host.contains('.'))
    };
    let urls = line
        .operands
        .iter()
        .copied()
        .chain(line.values("url"))
        .filter(is_address);
    let reached = urls
        .filter(|_| !line.has("unix-socket resolve x proxy"))
        .map(|url| Does::Reach(url, 80));
    let read = paths(
        Use::Read,
        sent.chain(line.values("T upload-file post-file")),
    );
    read.chain(reached)
        .chain(paths(Use::Write, line.values(outputs)))
        .collect()
}
