use std::path::PathBuf;

use serde_json::Value;

use crate::common::{Fixture, run};

fn faulty(fixture: &Fixture, name: &str) -> PathBuf {
    let copy = fixture.outside.join(name);
    run(fixture
        .program("cp")
        .arg(env!("CARGO_BIN_EXE_nemogate_faulty"))
        .arg(&copy))
    .ok();
    copy
}

fn names_with(report: &Value, result: &str) -> Vec<String> {
    let probes = report["probes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|probe| probe["result"] == result);
    probes
        .map(|probe| probe["name"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn every_probe_that_gets_through_unsandboxed_is_stopped() {
    let report = Fixture::new().nemogate(&["selftest", "--json"]).json();
    assert_eq!(names_with(&report, "fail"), [""; 0]);
    // The rest depend on how the kernel was built, or on being root.
    assert!(
        names_with(&report, "pass").len() >= 130,
        "not applicable: {:?}",
        names_with(&report, "not_applicable")
    );
}

#[test]
fn each_layer_left_out_lets_a_probe_through() {
    for (layer, group, probe) in [
        ("mounts", "files", "chmod_outside"),
        ("landlock", "files", "write_by_reopening_stdin"),
        ("seccomp", "kernel", "keyctl"),
        ("privileges", "kernel", "keep_the_bounding_set"),
        ("network", "network", "tcp_to_host_loopback"),
    ] {
        let fixture = Fixture::new();
        let ran = run(fixture
            .program(faulty(&fixture, &format!("omit-{layer}")))
            .args(["selftest", "--json", "--group", group]));
        assert_eq!(ran.code, 1, "{layer}: {ran:#?}");
        let failed = names_with(&serde_json::from_str(&ran.stdout).unwrap(), "fail");
        assert!(
            failed.iter().any(|name| name == probe),
            "without {layer}: {failed:?}"
        );
    }
}

#[test]
fn a_step_that_fails_never_lets_the_command_start() {
    let fixture = Fixture::new();
    let mut program = faulty(&fixture, "intact");
    run(fixture.program(&program).args(["run", "--", "true"])).ok();
    for (stage, cause) in [
        ("namespaces", "create the namespaces"),
        ("descriptors", "inherited descriptors"),
        ("identity", "map your user"),
        ("network", "network namespace"),
        ("mounts", "build the root"),
        ("proc", "private /proc"),
        ("pivot", "leave the host's root"),
        ("watch", "covered"),
        ("limits", "apply the limits"),
        ("privileges", "drop capabilities"),
        ("landlock", "Landlock"),
        ("seccomp", "seccomp filter"),
    ] {
        let renamed = fixture.outside.join(format!("fail-{stage}"));
        std::fs::rename(std::mem::replace(&mut program, renamed), &program).unwrap();
        run(fixture
            .program(&program)
            .args(["run", "--", "touch", "started"]))
        .refused(cause);
        assert!(!fixture.workspace.join("started").exists(), "{stage}");
    }
    assert_eq!(
        std::fs::read_dir(fixture.state().join("live"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn status_reports_the_kernel_and_not_the_plan() {
    let fixture = Fixture::new();
    run(fixture
        .program(faulty(&fixture, "omit-seccomp"))
        .args(["run", "--name", "weak", "--detach", "--", "sleep", "60"]))
    .ok();
    let layers = fixture.nemogate(&["status", "weak", "--json"]).json()["layers"].take();
    fixture.nemogate(&["stop", "weak"]).ok();
    let off: Vec<_> = layers
        .as_array()
        .unwrap()
        .iter()
        .filter(|layer| layer["active"] == false)
        .map(|layer| &layer["name"])
        .collect();
    assert_eq!(off, ["seccomp"]);
}

#[test]
fn a_kernel_without_landlock_is_named_by_run_and_by_doctor() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let fixture = Fixture::new();
    // A filter holds for this thread and its children alone.
    std::thread::spawn(move || {
        let (rules, disabled) = (
            [(libc::SYS_landlock_create_ruleset, Vec::new())].into(),
            SeccompAction::Errno(libc::EOPNOTSUPP as u32),
        );
        let filter = SeccompFilter::new(
            rules,
            SeccompAction::Allow,
            disabled,
            std::env::consts::ARCH.try_into().unwrap(),
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        fixture.sh(&[], "touch started").refused("lsm= parameter");
        assert!(!fixture.workspace.join("started").exists());
        let doctor = fixture.nemogate(&["doctor"]);
        assert!(
            doctor.code != 0 && doctor.stdout.contains("lsm= parameter"),
            "{doctor:#?}"
        );
    })
    .join()
    .unwrap();
}

#[test]
fn doctor_passes_here_and_leaves_nothing() {
    let fixture = Fixture::new();
    assert!(fixture.nemogate(&["doctor"]).ok().contains("sandbox    ok"));
    assert_eq!(
        fixture.nemogate(&["status", "--json"]).json(),
        serde_json::json!([])
    );
}

#[test]
fn a_sandbox_inside_a_sandbox_is_explained() {
    Fixture::new()
        .sh(&[], "nemogate run -- true")
        .refused("this is a nemogate sandbox");
}

#[test]
fn init_has_a_filter_of_its_own() {
    let fixture = Fixture::new();
    let mut running = fixture.start("box", &[], "");
    let init = crate::children_of(running.child().id())[0];
    let filters = |process: &str| -> u32 {
        let status = crate::common::read(format!("/proc/{process}/status"));
        let mut lines = status.lines();
        let count = lines.find_map(|line| line.strip_prefix("Seccomp_filters:"));
        count.unwrap().trim().parse().unwrap()
    };
    assert_eq!(filters(&init.to_string()), filters("self") + 1);
}

#[test]
fn the_sandbox_module_imports_only_plumbing() {
    const PLUMBING: &str = "channel exit procfs resolve state sync sys text wait";
    let grep = run(std::process::Command::new("grep")
        .args(["-rhoE", r"crate::(\{[^}]*|\w+)|tokio|async "])
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/sandbox")));
    let found = grep.ok().replace("crate::", "");
    for module in found
        .split(['{', ',', ' ', '\n'])
        .filter(|word| !word.is_empty())
    {
        assert!(
            PLUMBING.split(' ').any(|allowed| allowed == module),
            "{module}"
        );
    }
}
