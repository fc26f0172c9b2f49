//! A plan as a person reads it.

use std::fmt;

use super::Plan;
use crate::sandbox::step::{Access, Action, Owner};
use crate::sync::lock;
use crate::text;

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let words: Vec<String> = self
            .command
            .argv
            .iter()
            .map(|word| text::shell_word(&word.0))
            .collect();
        writeln!(f, "command    {}", words.join(" "))?;
        writeln!(f, "in         {}", self.command.cwd)?;
        writeln!(f, "blueprint  {}", self.blueprint)?;
        for profile in &self.profiles {
            writeln!(f, "profile    {} {}", profile.name, profile.digest)?;
        }
        writeln!(f, "plan       {}", self.digest().map_err(|_| fmt::Error)?)?;
        if self.request.unsandboxed {
            return writeln!(
                f,
                "\nUNGOVERNED: the command runs as you, with no layer at all"
            );
        }
        writeln!(
            f,
            "\nfilesystem (a root made of these alone, with Landlock over it)"
        )?;
        let width = self
            .steps
            .iter()
            .map(|step| step.path.to_string().chars().count())
            .max()
            .unwrap_or(0)
            .min(48);
        for step in &self.steps {
            writeln!(
                f,
                "  {:<13} {:<width$}  {}",
                label(&step.action),
                step.path,
                text::line(&step.why)
            )?;
        }
        for (path, covered) in lock(&self.covered).iter() {
            writeln!(
                f,
                "  {:<13} {:<width$}  {}",
                covered.label(),
                text::path(path),
                covered.why()
            )?;
        }
        writeln!(
            f,
            "\nprocess (own namespaces, seccomp, no capabilities, no_new_privs)"
        )?;
        writeln!(
            f,
            "  passes        {}",
            text::line(&self.command.pass_env.join(" "))
        )?;
        writeln!(
            f,
            "  sets          {}",
            text::line(
                &self
                    .command
                    .env
                    .keys()
                    .cloned()
                    .collect::<Vec<_>>()
                    .join(" ")
            )
        )?;
        let (process, tmp_size) = (&self.policy.process, self.policy.filesystem.tmp_size);
        for (name, limit) in [
            ("timeout", process.timeout.map(String::from)),
            ("memory", process.memory.map(String::from)),
            (
                "max_processes",
                process.max_processes.map(|most| most.to_string()),
            ),
            ("tmp_size", tmp_size.map(String::from)),
        ] {
            limit.map_or(Ok(()), |limit| writeln!(f, "  {name:<13} {limit}"))?;
        }
        writeln!(
            f,
            "\nnetwork (own namespace; the only way out is the gateway)"
        )?;
        writeln!(f, "{}", super::why::describe(&self.policy.network))?;
        super::inference::describe(&self.policy, f)?;
        super::action::describe(&self.policy.actions, f)
    }
}

fn label(action: &Action) -> &'static str {
    match action {
        Action::Bind {
            owner: Owner::Nobody,
            ..
        } => "read, public",
        Action::Bind {
            access: Access::Read,
            ..
        }
        | Action::Pin {
            access: Access::Read,
        } => "read",
        Action::Bind { .. } => "write",
        Action::Pin { .. } => "write, pinned",
        Action::Overlay { .. } | Action::Cache { .. } => "copy-on-write",
        Action::Review { .. } => "copy",
        Action::Home { .. } | Action::Layer { .. } => "persistent",
        Action::Private | Action::Processes | Action::Terminals => "private",
        Action::Scaffold => "empty",
        Action::Empty => "hidden",
        Action::File(_) | Action::Seed(_) => "generated",
        Action::Link { .. } => "link",
        Action::Device => "device",
    }
}
