//! Which entries of a git configuration could make the host run something.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

use super::config::{Entry, parse};
use crate::digest::Digest;

/// In these sections a key is a risk unless it is listed here.
const GUARDED_SECTIONS: [(&str, &str); 8] = [
    (
        "core",
        "abbrev autocrlf bare commentchar compression eol filemode ignorecase logallrefupdates longpaths \
         precomposeunicode quotepath repositoryformatversion safecrlf sparsecheckout sparsecheckoutcone \
         splitindex symlinks untrackedcache whitespace",
    ),
    (
        "diff",
        "algorithm colormoved context mnemonicprefix noprefix renamelimit renames",
    ),
    ("http", "postbuffer version"),
    ("init", "defaultbranch"),
    ("lfs", "access locksverify repositoryformatversion"),
    (
        "merge",
        "autostash conflictstyle ff log renamelimit renames",
    ),
    (
        "remote",
        "fetch gh-resolved mirror partialclonefilter promisor prune push tagopt",
    ),
    (
        "submodule",
        "active branch fetchrecursesubmodules ignore path recurse shallow",
    ),
];
/// Every key of these is a risk.
const RISKY_SECTIONS: &str = "browser credential difftool filter gpg guitool help hook imap include includeif instaweb \
    interactive man mergetool pager protocol safe sendemail sequence ssh tar trailer uploadpack url web";
/// These hold text that is only ever shown or compared.
const TEXT_SECTIONS: &str = "author branch color committer pretty user";
/// Elsewhere, as in the section of a tool that we do not know, a name that ends so is a risk.
const PROGRAM_ENDINGS: &str = "cmd command dir editor exec helper hook hooks octopus options pager path program \
    script template tool twohead";

/// Found on the `PATH`, and they run nothing that is in the file they are given.
const PLAIN_PROGRAMS: &str = "cat false less more nano nvim true vi vim";

pub struct Risk {
    pub key: String,
    /// Of the key and value.
    pub digest: Digest,
    span: Range<usize>,
}

/// The risky entries of a configuration. `is_ours` judges the value of `core.worktree`.
pub fn risks(text: &[u8], is_ours: impl Fn(&Path) -> bool) -> Vec<Risk> {
    let parsed = parse(text);
    let is_risk = |entry: &&Entry| {
        if entry.is("core", "worktree") {
            !is_ours(entry.path())
        } else {
            !is_harmless(entry)
        }
    };
    let risks = parsed.entries.iter().filter(is_risk).map(|entry| {
        let key = entry.key();
        Risk {
            digest: Digest::of([key.as_bytes(), b"\0", &entry.value].concat()),
            key,
            span: entry.span.clone(),
        }
    });
    let unread = parsed.broken_at.map(|at| Risk {
        key: "text that is not configuration".into(),
        digest: Digest::of(&text[at..]),
        span: at..text.len(),
    });
    risks.chain(unread).collect()
}

fn is_harmless(entry: &Entry) -> bool {
    let (section, name, value) = (
        entry.section.as_str(),
        entry.name.as_str(),
        &entry.value[..],
    );
    let listed = |words: &str, word| words.split(' ').any(|listed| listed == word);
    let is_word = !value.starts_with(b"-")
        && value
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte));
    match (section, name) {
        ("remote" | "submodule", "url" | "pushurl" | "pushdefault")
        | ("branch", "remote" | "pushremote") => {
            // `ext::COMMAND` and its kin name a program.
            !value.starts_with(b"-")
                && !value
                    .split(|byte| b"/[".contains(byte))
                    .take(1)
                    .any(has_double_colon)
        }
        ("submodule", "update") => is_word,
        ("core", "hookspath") => value == b"/dev/null",
        ("core", "editor" | "pager") => PLAIN_PROGRAMS
            .split(' ')
            .any(|program| program.as_bytes() == value),
        ("gpg", "format") => is_word,
        ("core", "fsmonitor") => matches!(value, b"true" | b"false"),
        _ => match GUARDED_SECTIONS
            .iter()
            .find(|(guarded, _)| *guarded == section)
        {
            Some((_, harmless)) => listed(harmless, name),
            None if listed(RISKY_SECTIONS, section) => false,
            None if PROGRAM_ENDINGS
                .split(' ')
                .any(|ending| name.ends_with(ending)) =>
            {
                false
            }
            None => is_word || listed(TEXT_SECTIONS, section),
        },
    }
}

fn has_double_colon(text: &[u8]) -> bool {
    memchr::memmem::find(text, b"::").is_some()
}

/// The configuration without these entries, and without the headers that then have none.
pub fn without(text: &[u8], risks: &[Risk]) -> Vec<u8> {
    let cut_starts: HashSet<usize> = risks.iter().map(|risk| risk.span.start).collect();
    let entries = parse(text).entries;
    let sections = entries.chunk_by(|one, next| one.header == next.header);
    let emptied = sections.filter(|section| {
        section
            .iter()
            .all(|entry| cut_starts.contains(&entry.span.start))
    });
    let headers = emptied.map(|section| section[0].header.start..section[0].span.start);
    let mut cuts: Vec<Range<usize>> = risks
        .iter()
        .map(|risk| risk.span.clone())
        .chain(headers)
        .collect();
    cuts.sort_unstable_by_key(|cut| (cut.start, cut.end));
    let (mut kept, mut from) = (Vec::with_capacity(text.len()), 0);
    for cut in cuts {
        kept.extend(&text[from..cut.start]);
        while kept.pop_if(|byte| matches!(byte, b' ' | b'\t')).is_some() {}
        from = cut.end;
    }
    kept.extend(&text[from..]);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> Vec<Risk> {
        risks(text.as_bytes(), |path| path == Path::new("../ours"))
    }

    #[test]
    fn what_ordinary_commands_write_is_harmless() {
        let text = "[core]\nrepositoryformatversion = 0\nbare = false\nworktree = ../ours\n[user]\nname = A B\n\
            [remote \"origin\"]\nurl = https://[::1]/a.git\nfetch = +refs/heads/*:refs/remotes/origin/*\n\
            [branch \"main\"]\nremote = origin\nmerge = refs/heads/main\n[submodule \"s\"]\nurl = git@host:a\nactive\n\
            [pull]\nrebase = true\n[alias]\nst = status\n[sometool]\nlevel = 3\n";
        assert_eq!(
            found(text)
                .into_iter()
                .map(|risk| risk.key)
                .collect::<Vec<_>>(),
            [""; 0]
        );
    }

    #[test]
    fn each_way_to_name_a_program_is_a_risk() {
        for text in [
            "[core]fsmonitor = sh",
            "[CORE]\nHooksPath = x",
            "[core]\nworktree = /home",
            "[core \"pager\0\"]\nbare = x",
            "[alias]\nst = !sh x",
            "[include]\npath = x",
            "[filter.a]\nclean = sh",
            "[diff \"a\"]\ntextconv = sh",
            "[remote \"a\"]\nurl = ext::sh x",
            "[remote \"a\"]\nuploadpack = sh",
            "[branch \"a\"]\nremote = ext::sh x",
            "[submodule \"a\"]\nupdate = !sh",
            "[gc]\nrecentObjectsHook = sh",
            "[sometool]\nstart = ./x",
        ] {
            assert_eq!(found(text).len(), 1, "{text:?}");
        }
    }

    #[test]
    fn cutting_risks_keeps_the_rest_as_it_was() {
        let kept = "[core]\n\tbare = false\n# mine\n[user]\n\tname = A\n";
        let text = "[core]\n\tpager = a \\\n b\n\tbare = false\n# mine\n[user]\n\tname = A\n[alias]\n\tx = !y\n???";
        assert_eq!(
            String::from_utf8(without(text.as_bytes(), &found(text))).unwrap(),
            kept
        );
    }
}
