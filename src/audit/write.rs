//! The one writer of records.

use std::fs::File;
use std::io::{BufReader, Write};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::anchor::Anchor;
use super::verify::{Chain, follow_chain};
use super::{FORMAT_VERSION, Key, Kind};
use crate::digest::Digest;
use crate::state::{Live, RunId, State, files};
use crate::sync::lock;

pub struct Log {
    state: State,
    run: RunId,
    key: Key,
    live: Live,
    file: File,
    /// `None` once the log has ended.
    chain: Mutex<Option<Chain>>,
}

#[derive(Serialize)]
struct Fields<'a, T> {
    v: u32,
    seq: u64,
    time: String,
    run: &'a RunId,
    kind: &'a Kind,
    #[serde(flatten)]
    body: &'a T,
}

impl Log {
    pub fn create(state: &State, run: RunId, live: Live) -> Result<Self> {
        state.folder("runs")?;
        let key = Key::load(state)?;
        let chain = Chain::empty(&run);
        live.write_marker(
            &Anchor {
                run: run.clone(),
                heads: [chain.head; 2],
            }
            .seal(&key),
        )?;
        let file = files::private()
            .create_new(true)
            .open(state.log_path(&run))
            .context("cannot create the log")?;
        Ok(Self {
            state: state.clone(),
            run,
            key,
            live,
            file,
            chain: Some(chain).into(),
        })
    }

    /// Takes over the log of a crashed run, with whether it ends where its anchor says.
    /// Frees the name and gives `None` if there is no log to finish.
    pub fn resume(state: &State, live: Live) -> Result<Option<(Self, bool)>> {
        let key = Key::load(state)?;
        let anchor = Anchor::open(&live.read_marker()?, &key);
        let file = anchor
            .as_ref()
            .map(|anchor| files::if_present(files::private().open(state.log_path(&anchor.run))));
        if let (Some(Anchor { run, heads }), Some(file)) = (anchor, file.transpose()?.flatten()) {
            let followed = follow_chain(&run, BufReader::new(&file))?;
            if !followed.has_ended() {
                let intact = followed.broken_at.is_none() && heads.contains(&followed.chain.head);
                if intact {
                    // All that can follow is half a record, whose decision never took effect.
                    file.set_len(followed.chain.length)?;
                }
                let chain = Chain {
                    length: file.metadata()?.len(),
                    ..followed.chain
                };
                return Ok(Some((
                    Self {
                        state: state.clone(),
                        run,
                        key,
                        live,
                        file,
                        chain: Some(chain).into(),
                    },
                    intact,
                )));
            }
        }
        live.release()?;
        Ok(None)
    }

    pub fn run(&self) -> &RunId {
        &self.run
    }

    pub fn live(&self) -> &Live {
        &self.live
    }

    /// How many bytes have been written.
    pub fn length(&self) -> u64 {
        lock(&self.chain).map_or(0, |chain| chain.length)
    }

    /// Adds a record. `body` is a struct or map; its keys must differ from those of the envelope.
    pub fn append(&self, kind: Kind, body: &impl Serialize) -> Result<()> {
        self.write(kind, body, false).map(drop)
    }

    /// Adds a record that is signed by itself, on disk before this returns, and never pruned.
    /// Gives its line, which [`super::PublicKey::signed`] can check anywhere.
    pub fn append_lasting(&self, kind: Kind, body: &impl Serialize) -> Result<String> {
        self.state.keep_run(&self.run)?;
        let line = self.write(kind, body, true)?;
        self.file.sync_data().context("cannot write the log")?;
        Ok(String::from_utf8(line)?)
    }

    /// Signs the whole log with a last record, and frees the run's name.
    pub fn close(&self, body: &impl Serialize) -> Result<()> {
        self.write(Kind::End, body, true)?;
        self.live.release()
    }

    fn write(&self, kind: Kind, body: &impl Serialize, signed: bool) -> Result<Vec<u8>> {
        let mut open_chain = lock(&self.chain);
        let chain = open_chain.context("the log has ended")?;
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let mut line = Vec::with_capacity(512);
        serde_json::to_writer(
            &mut line,
            &Fields {
                v: FORMAT_VERSION,
                seq: chain.records,
                time,
                run: &self.run,
                kind: &kind,
                body,
            },
        )?;
        if signed {
            // It cannot be escaped once it is signed, and an exported line is shown as it is.
            line = crate::text::safe_json(str::from_utf8(&line)?)
                .into_owned()
                .into();
        }
        ensure!(
            line.len() <= super::read::LONGEST_RECORD - 256,
            "the record is too long for the log"
        );
        line.pop();
        write!(line, r#","prev":"{}""#, chain.head.hex())?;
        if signed {
            let signature = self.key.sign(&line);
            write!(line, r#","sig":"{signature}""#)?;
        }
        line.push(b'}');
        let head = Digest::of(&line);
        self.live.write_marker(
            &Anchor {
                run: self.run.clone(),
                heads: [chain.head, head],
            }
            .seal(&self.key),
        )?;
        line.push(b'\n');
        if let Err(error) = self.file.write_all_at(&line, chain.length) {
            self.file.set_len(chain.length)?;
            return Err(error).context("cannot write the log");
        }
        *open_chain = (kind != Kind::End).then_some(Chain {
            head,
            records: chain.records + 1,
            length: chain.length + line.len() as u64,
        });
        line.pop();
        Ok(line)
    }
}
