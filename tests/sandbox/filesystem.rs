use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use crate::common::{Fixture, NEMOGATE, read, run, text, wait_until, write};
use crate::is_root;

#[test]
fn the_workspace_is_writable_at_its_real_path() {
    let fixture = Fixture::new();
    let script = "mkdir a b && echo x >a/f && ln a/f b/hard && python3 -c 'import os; os.rename(\"a/f\", \"b/f\")' && pwd -P";
    assert_eq!(fixture.sh(&[], script).ok(), text(&fixture.workspace));
    assert_eq!(read(fixture.workspace.join("b/f")), "x\n");
}

#[test]
fn home_and_tmp_are_private_empty_and_temporary() {
    let fixture = Fixture::new();
    write(fixture.home.join("notes.txt"), "");
    assert_eq!(
        fixture
            .sh(&[], "ls ~; touch ~/a.lock /tmp/left; mv ~/a.lock ~/b")
            .ok(),
        ""
    );
    assert_eq!(fixture.sh(&[], "ls ~; ! ls /tmp/left 2>/dev/null").ok(), "");
    assert!(!fixture.home.join("b").exists());
}

#[test]
fn a_write_beside_the_workspace_fails_instead_of_vanishing() {
    let fixture = Fixture::new();
    let project = fixture.home.join("code/project");
    fs::create_dir_all(&project).unwrap();
    for workspace in [&project, &fixture.workspace] {
        let ran = run(fixture
            .sh_command(&[], "mkdir ../other")
            .current_dir(workspace));
        assert!(ran.stderr.contains("Read-only file system"), "{ran:#?}");
    }
}

#[test]
fn a_folder_that_holds_too_much_is_not_granted_unasked() {
    let fixture = Fixture::new();
    let canary = text(&write(fixture.home.join(".ssh/key"), "canary"));
    for folder in [
        &fixture.home,
        &fixture.root,
        &fixture.home.join(".ssh"),
        &"/tmp".into(),
        &"/etc".into(),
    ] {
        let ran = run(fixture
            .sh_command(&[], &format!("cat {canary} 2>/dev/null; echo started"))
            .current_dir(folder));
        assert_eq!(ran.stdout, "started\n");
        assert!(
            ran.stderr.lines().count() == 1
                && ran
                    .stderr
                    .contains(&format!("--workspace {}", text(folder))),
            "{ran:#?}"
        );
    }
    assert_eq!(
        run(fixture
            .sh_command(&["--workspace", "."], "cat key")
            .current_dir(fixture.home.join(".ssh")))
        .ok(),
        "canary"
    );
}

#[test]
fn state_stays_hidden_and_in_place_whatever_is_granted() {
    let fixture = Fixture::new();
    let script = "ls -A ~/.local/state/nemogate ~/.config/nemogate | grep -v -e : -e '^$'
        mv ~/.local ~/moved; mv ~/.local/state ~/.local/moved; touch ~/.config/nemogate/planted; touch ~/mine";
    assert_eq!(
        fixture.sh(&["--write", &text(&fixture.home)], script).ok(),
        ""
    );
    assert!(fixture.home.join("mine").exists() && fixture.state().join("signing.key").exists());
    assert!(!fixture.home.join(".config/nemogate/planted").exists());
    fixture
        .sh(&["--read", &text(&fixture.state().join("runs"))], "true")
        .refused("never visible");
}

#[test]
fn a_grant_does_not_follow_a_link_out_of_the_workspace() {
    let fixture = Fixture::new();
    symlink(&fixture.outside, fixture.workspace.join("data")).unwrap();
    for flag in ["--read", "--write", "--workspace"] {
        fixture
            .sh(&[flag, "data"], "true")
            .refused("is a symlink in a folder that a sandbox can write");
    }
}

#[test]
fn hide_wins_over_grants_and_survives_a_save_on_the_host() {
    let fixture = Fixture::new();
    let secret = write(fixture.workspace.join("config/secrets.yaml"), "canary");
    write(fixture.outside.join("keys/a.pem"), "canary");
    let profile = fixture.profile(
        "p",
        &format!(
            "[filesystem]\nhide = [\"config/secrets.yaml\", \"{0}/keys\"]\nread = [\"{0}/keys/a.pem\"]",
            text(&fixture.outside)
        ),
    );
    let running = fixture.start("box", &["--profile", &profile], "");
    let inside = |script: &str| fixture.nemogate(&["exec", "box", "--", "sh", "-c", script]);
    assert_eq!(
        inside(&format!(
            "cat config/* {}/keys/a.pem; mv config moved",
            text(&fixture.outside)
        ))
        .stdout,
        ""
    );
    fs::rename(
        write(fixture.workspace.join("config/new"), "saved canary"),
        &secret,
    )
    .unwrap();
    wait_until("it is logged", || {
        fixture
            .nemogate(&["log", "box", "--json"])
            .ok()
            .contains("mount_restored")
    });
    assert_eq!(inside("cat config/secrets.yaml").ok(), "");
    running.finish().ok();
    assert_eq!(read(secret), "saved canary");
}

#[test]
fn odd_paths_and_linked_homes_work() {
    let fixture = Fixture::new();
    let odd = fixture
        .outside
        .join(OsStr::from_bytes(b"closed/my caf\xe9: a,b"));
    fs::create_dir_all(&odd).unwrap();
    fs::set_permissions(odd.parent().unwrap(), fs::Permissions::from_mode(0o711)).unwrap();
    let linked_home = fixture.root.join("link");
    symlink("home", &linked_home).unwrap();
    symlink("/nowhere", fixture.home.join(".rustup")).unwrap();
    let ran = run(fixture
        .sh_command(&[], "touch made ~/lock && echo ~")
        .current_dir(&odd)
        .env("HOME", &linked_home));
    assert_eq!(ran.ok(), text(&linked_home));
    assert!(odd.join("made").exists());
}

#[test]
fn a_read_only_workspace_can_be_read() {
    let fixture = Fixture::new();
    write(fixture.workspace.join("a"), "text");
    let profile = fixture.profile("p", "filesystem.workspace = \"read\"");
    assert_eq!(
        fixture
            .sh(&["--profile", &profile], "cat a; ! touch b 2>/dev/null")
            .ok(),
        "text"
    );
}

#[test]
fn a_uid_with_no_passwd_entry_has_a_name_and_a_home() {
    let fixture = Fixture::new();
    let state = text(&fixture.state());
    let script = format!(
        "HOME=/ XDG_STATE_HOME={state} unshare --map-user=54321 --map-group=54321 {NEMOGATE} run -- sh -c 'touch ~/lock; id -un'"
    );
    assert_eq!(fixture.host_sh(&script), "user");
}

#[test]
fn files_that_only_root_may_read_stay_closed() {
    // `test` asks the kernel, and opens nothing.
    assert_eq!(
        Fixture::new()
            .sh(
                &[],
                "test -e /etc/shadow && test -r /etc/passwd && ! test -r /etc/shadow; echo $?"
            )
            .ok(),
        "0"
    );
}

#[test]
fn the_workspace_of_another_user_is_written_as_that_user() {
    let fixture = Fixture::new();
    // An ordinary user can have only their own folder.
    let owner = if is_root() {
        54321
    } else {
        nix::unistd::geteuid().as_raw()
    };
    std::os::unix::fs::chown(&fixture.workspace, Some(owner), None).unwrap();
    fixture.sh(&[], "touch made").ok();
    assert_eq!(
        fixture.workspace.join("made").metadata().unwrap().uid(),
        owner
    );
}

#[test]
fn a_hosts_socket_in_a_grant_is_reachable_only_where_status_says_so() {
    let fixture = Fixture::new();
    let socket = fixture.workspace.join("daemon.sock");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    let connect =
        "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"daemon.sock\")'";
    let _running = fixture.start("box", &[], "");
    let is_said = fixture
        .nemogate(&["status", "box"])
        .ok()
        .contains("inside a granted folder is reachable");
    assert_eq!(fixture.sh(&[], connect).code == 0, is_said);
    fixture.sh(&["--write", &text(&socket)], connect).ok();
}

#[test]
fn a_device_is_there_only_when_granted() {
    let fixture = Fixture::new();
    let device = ["/dev/kmsg", "/dev/fuse", "/dev/console", "/dev/core"]
        .into_iter()
        .find(|path| fs::exists(path).unwrap())
        .unwrap();
    assert_eq!(fixture.sh(&[], &format!("test -c {device}")).code, 1);
    fixture
        .sh(
            &["--device", device],
            &format!("test -c {device} && test -d /sys/devices"),
        )
        .ok();
    fixture
        .sh(&["--device", "/etc/passwd"], "true")
        .refused("not a device");
    fixture.sh(&["--write", device], "true").refused("--device");
}
