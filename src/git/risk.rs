//! Which entries of a git configuration could make the host run something.

use super::config::Key;

/// In these sections a key is a risk unless it is listed here.
const GUARDED_SECTIONS: [(&str, &str); 9] = [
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
    // `instructionFormat` can put an `exec` line into every rebase.
    (
        "rebase",
        "abbreviatecommands autosquash autostash forkpoint stat updaterefs",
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
    interactive man mergetool pager pretty protocol safe sendemail sequence ssh tar trailer uploadpack url web";
/// These hold text that is only ever shown or compared.
const TEXT_SECTIONS: &str = "author branch color committer user";
/// Elsewhere, as in the section of a tool that we do not know, a name that ends so is a risk.
const PROGRAM_ENDINGS: &str = "cmd command dir editor exec helper hook hooks octopus options pager path program \
    script template tool twohead";
/// Found on the `PATH`, and they run nothing that is in the file they are given.
const PLAIN_PROGRAMS: &str = "cat false less more nano nvim true vi vim";
/// What `git lfs install` writes.
const LFS_FILTERS: [&str; 4] = [
    "git-lfs clean -- %f",
    "git-lfs smudge -- %f",
    "git-lfs filter-process",
    "true",
];

/// Whether an entry names no program. Where `core.worktree` may point is the caller's to judge.
pub fn is_harmless(key: &Key, value: &[u8]) -> bool {
    let section = key.section.as_str();
    let name = key.name.as_str();
    let listed = |words: &str, word| words.split(' ').any(|listed| listed == word);
    let is_word = !value.starts_with(b"-")
        && value
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte));
    match (section, name) {
        ("remote" | "submodule", "url" | "pushurl") | ("branch", "remote") => {
            // `ext::COMMAND` and its kin name a program.
            let scheme = value
                .split(|byte| b"/[".contains(byte))
                .next()
                .unwrap_or_default();
            !value.starts_with(b"-") && memchr::memmem::find(scheme, b"::").is_none()
        }
        ("remote", "pushdefault") | ("branch", "pushremote") => is_word,
        ("submodule", "update") | ("gpg", "format") => is_word,
        ("core", "hookspath") => value == b"/dev/null",
        ("core", "editor" | "pager") => PLAIN_PROGRAMS
            .split(' ')
            .any(|program| program.as_bytes() == value),
        ("core", "fsmonitor") => matches!(value, b"true" | b"false"),
        ("filter", _) => {
            key.subsection.as_deref() == Some(b"lfs")
                && LFS_FILTERS.iter().any(|usual| usual.as_bytes() == value)
        }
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

/// Whether a key says where pushes go.
pub fn is_address(key: &Key) -> bool {
    key.section == "remote" && matches!(key.name.as_str(), "url" | "pushurl")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::git::config::parse;

    fn risks(text: &str) -> Vec<String> {
        let entries = parse(text.as_bytes()).entries.into_iter();
        let risky = entries.filter(|entry| !is_harmless(&entry.key, &entry.value));
        risky.map(|entry| entry.key.to_string()).collect()
    }

    #[test]
    fn what_ordinary_commands_write_is_harmless() {
        let text = "[core]\nrepositoryformatversion = 0\nbare = false\n[user]\nname = A B\n\
            [remote \"origin\"]\nurl = https://[::1]/a.git\nfetch = +refs/heads/*:refs/remotes/origin/*\n\
            [branch \"main\"]\nremote = origin\nmerge = refs/heads/main\n[submodule \"s\"]\nurl = git@host:a\nactive\n\
            [pull]\nrebase = true\n[alias]\nst = status\n[sometool]\nlevel = 3\n\
            [filter \"lfs\"]\nprocess = git-lfs filter-process\n";
        assert_eq!(risks(text), [""; 0]);
    }

    #[test]
    fn each_way_to_name_a_program_is_a_risk() {
        for text in [
            "[core]fsmonitor = sh",
            "[CORE]\nHooksPath = x",
            "[core]\nworktree = /home",
            "[alias]\nst = !sh x",
            "[include]\npath = x",
            "[filter.a]\nclean = sh",
            "[filter.lfs]\nclean = sh",
            "[diff \"a\"]\ntextconv = sh",
            "[remote \"a\"]\nurl = ext::sh x",
            "[remote \"a\"]\nuploadpack = sh",
            "[branch \"a\"]\nremote = ext::sh x",
            "[submodule \"a\"]\nupdate = !sh",
            "[gc]\nrecentObjectsHook = sh",
            "[rebase]\ninstructionFormat = mine",
            "[pretty]\nmine = %nexec x",
            "[sometool]\nstart = ./x",
        ] {
            assert_eq!(risks(text).len(), 1, "{text:?}");
        }
    }
}
