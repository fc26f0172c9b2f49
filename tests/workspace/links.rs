//! Ways from the workspace to the rest of the host: hard links, symlinks, sockets and pipes.

use std::os::unix::net::UnixListener;

use crate::project::{Project, Succeeded};

#[test]
fn no_write_reaches_a_file_outside_through_a_hard_link() {
    let project = Project::plain(
        "git init -q ../origin; git -C ../origin commit -qm a --allow-empty; git clone -q ../origin .; mkdir node_modules ../store
         echo safe | tee ../store/a ../store/b > own; ln ../store/a node_modules/a; ln own twin",
    );
    let spoil = "for f in node_modules/* own $(find .git/objects -type f); do chmod u+w $f; echo spoilt > $f; done";
    project.inside("true").succeeded();
    project.host("git clone -q . ../later");
    let mut run = project.start(
        "t",
        &format!("pause; until_true 'test $(stat -c %h node_modules/b) = 1'; {spoil}"),
    );
    run.until_paused();
    project.host("ln ../store/b node_modules/b");
    run.finish().succeeded();
    assert_eq!(
        project.host("cat ../store/* twin; git -C ../origin fsck; git -C ../later fsck"),
        "safe\nsafe\nspoilt\n"
    );
}

#[test]
fn a_hard_link_is_no_way_around_a_cover() {
    let project = Project::plain("echo mine > .envrc; ln .envrc other");
    project.inside("echo changed > other").succeeded();
    assert_eq!(project.host("cat .envrc"), "mine\n");
}

#[test]
fn a_new_link_that_leads_out_is_held_and_others_are_not() {
    let project = Project::git("ln -s ../elsewhere mine");
    let script = "ln -s ~/.bashrc notes.txt; ln -s ../../x up; mkdir -p d .venv; ln -s ../mine d/chain; ln -s d inside; ln -s /usr/bin/env env; ln -s ~/python .venv/python
        sleep 0.2; readlink up";
    assert_eq!(project.inside(script).succeeded(), "../../x\n");
    assert_eq!(
        project.host("find * .venv ! -type d | sort"),
        ".venv/python\nenv\ninside\nmine\n"
    );
    project.changes("apply up").succeeded();
    assert_eq!(project.host("readlink up"), "../../x\n");
}

#[test]
fn the_hosts_sockets_and_pipes_cannot_be_used_and_the_sandboxs_own_can() {
    let project = Project::plain("mkfifo pipe");
    let _early = UnixListener::bind(project.path("early")).unwrap();
    drop(UnixListener::bind(project.path("stale")).unwrap());
    let own = "import socket, time\nserver = socket.socket(socket.AF_UNIX); server.bind('stale'); server.listen(); time.sleep(0.2)\nsocket.socket(socket.AF_UNIX).connect('stale')";
    let script = format!(
        "set -e; test -f early -a -f pipe; rm stale; python3 -c \"{own}\"; mkfifo own; sleep 0.1; test -p own; pause; until_true 'test -f late -a -f late-pipe'"
    );
    let mut run = project.start("t", &script);
    run.until_idle();
    let _late = UnixListener::bind(project.path("late")).unwrap();
    project.host("mkfifo late-pipe; sleep 0.3");
    run.finish().succeeded();
}
