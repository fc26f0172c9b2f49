//! What a sandbox leaves behind must not stop later commands.

use crate::common::NEMOGATE;
use crate::project::{Project, Succeeded};

#[test]
fn a_very_long_key_is_held_like_any_other() {
    let project = Project::git("");
    let key = r"head -c 1100000 /dev/zero | tr '\0' a";
    project
        .inside(&format!(
            "git init -q nested; (echo '[core]'; {key}) >> nested/.git/config"
        ))
        .succeeded();
    assert!(
        project
            .changes("")
            .succeeded()
            .contains("nested/.git/config")
    );
    project.inside("true").succeeded();
}

#[test]
fn a_sandbox_that_filled_the_disk_can_be_removed() {
    let project = Project::plain("");
    // A run that starts on the one free page gets its marker written, and then no record.
    let script = format!(
        r#"export XDG_STATE_HOME=$HOME/state; mkdir ~/state; mount -t tmpfs -o size=1m none ~/state
        {NEMOGATE} run --name t -- sh -c "head -c 2m /dev/zero > ~/big" 2>/dev/null || true
        head -c 1m /dev/zero > ~/state/rest 2>/dev/null || true
        truncate -s -$(getconf PAGESIZE) ~/state/nemogate/homes/t/big
        {NEMOGATE} run -- true 2>/dev/null || true
        {NEMOGATE} run -- true 2>&1 | grep -c "cannot clean up"
        {NEMOGATE} status 2>/dev/null | grep -c "^t "
        {NEMOGATE} rm t 2>/dev/null
        {NEMOGATE} run -- echo works"#
    );
    assert_eq!(
        project.host(&format!(
            "unshare --map-root-user --mount sh -ec '{script}'"
        )),
        "1\n1\nworks\n"
    );
}

#[test]
fn a_home_of_any_depth_can_be_removed() {
    let project = Project::plain("");
    let deep = "d/".repeat(1500);
    project
        .inside(&format!(
            "cd; mkdir -p a/{deep} b/{deep}; chmod 0 b/{deep}; mv b a/{deep}"
        ))
        .succeeded();
    project.host(&format!("ulimit -n 256; {NEMOGATE} rm t"));
    assert_eq!(
        project.host("cd ~/.local/state/nemogate; find homes trash -mindepth 1"),
        ""
    );
}
