//! One gateway process, from its start to why it ended.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;

use super::{Answers, Life};
use crate::channel::{Channel, Descriptor};
use crate::gate::shortened;
use crate::gateway::process::VERB;
use crate::gateway::protocol::{Errand, Fetched, Setup};
use crate::machine::Machine;
use crate::text;

const MOST_LAST_WORDS: u64 = 1024;

/// What each gateway of a run is given. The supervisor keeps the sockets open between two of them.
pub struct Equipment {
    pub authority_key: String,
    pub dns: Descriptor,
    pub http: Descriptor,
    pub https: Descriptor,
}

pub struct Child {
    process: KillOnDrop,
    link: tokio::net::UnixStream,
    errands: oneshot::Receiver<Result<()>>,
}

struct KillOnDrop(std::process::Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Child {
    pub fn start(answers: &Arc<Answers>, equipment: &Equipment) -> Result<Self> {
        let (channel, its_channel) = UnixStream::pair()?;
        let (link, its_link) = UnixStream::pair()?;
        link.set_nonblocking(true)?;
        its_link.set_nonblocking(true)?;
        // In a group of its own, where the terminal's signals do not reach it.
        let process = Command::new("/proc/self/exe")
            .arg0("nemogate")
            .arg(VERB)
            .env_clear()
            .current_dir("/")
            .process_group(0)
            .stdin(OwnedFd::from(its_channel))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let process = KillOnDrop(process);
        let command = &answers.plan.command;
        let kept = answers.kept();
        let setup = Setup {
            sandbox: answers.gate.log().run().name.clone(),
            policy: (&*answers.gate.policy()).into(),
            authority_key: equipment.authority_key.clone(),
            proxies: answers.machine.proxies(),
            names: kept.names.clone(),
            last_stop: kept.last_stop.clone(),
            home: answers.plan.home_inside().into(),
            folder: command.cwd.clone(),
            link: OwnedFd::from(its_link).into(),
            dns: equipment.dns.clone(),
            http: equipment.http.clone(),
            https: equipment.https.clone(),
        };
        drop(kept);
        let answers = answers.clone();
        let run_errands = move || {
            let channel = Channel::<Setup, Errand>::new(channel);
            // If it has gone already, its status says why.
            if channel.send(&setup).is_err() {
                return Ok(());
            }
            drop(setup);
            let channel = channel.switch::<Fetched, Errand>();
            while let Some(errand) = channel.receive()? {
                if channel.send(&answers.fetch(errand)).is_err() {
                    break;
                }
            }
            Ok(())
        };
        let (ended, errands) = oneshot::channel();
        let thread = std::thread::Builder::new().name("errands".into());
        thread.spawn(move || ended.send(run_errands()))?;
        Ok(Self {
            process,
            link: tokio::net::UnixStream::from_std(link)?,
            errands,
        })
    }

    /// Answers it for as long as it lives and keeps to the protocol. Gives why that ended.
    pub async fn serve(mut self, answers: &Arc<Answers>, life: &Life) -> String {
        let calls = life.link.clone();
        let served = tokio::select! {
            served = calls.serve(self.link, |call| answers.answer(call)) => served,
            served = &mut self.errands => served.unwrap_or_else(|failed| Err(failed.into())),
            () = life.must_end.notified() => Err(anyhow!("it did not answer in time")),
        };
        let process = &mut self.process.0;
        let _ = process.kill();
        let status = process.wait();
        let mut last_words = Vec::new();
        if let Some(errors) = process.stderr.take() {
            let _ = errors.take(MOST_LAST_WORDS).read_to_end(&mut last_words);
        }
        let last_words = String::from_utf8_lossy(&last_words);
        let why = match (served, status) {
            (Err(error), _) => format!("it was ended: {error:#}"),
            _ if !last_words.is_empty() => last_words.trim().into(),
            (_, Ok(status)) => format!("it ended with {status}"),
            (_, Err(error)) => format!("it ended: {error}"),
        };
        shortened(text::line(&why).into())
    }
}
