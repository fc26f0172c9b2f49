//! Calls in both directions over one unix socket, any number at a time.
//!
//! A frame is a length and that much JSON, as on a [`super::Channel`], but no descriptor travels.
//! The frames that are ready together go out in one write, so a busy link makes few system calls.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::{Notify, oneshot};
use tokio::task::{AbortHandle, JoinSet};

use super::{HEADER_BYTES, Message};
use crate::sync::lock;

/// A process that goes past either is not one that can be worked with.
const MOST_OPEN_CALLS: usize = 1 << 16;
const MOST_UNSENT_BYTES: usize = 256 << 20;
const READ_BUFFER_BYTES: usize = 64 << 10;

/// A message that gets a reply. `MAX_BYTES` bounds every frame that its sender writes.
pub trait Call: Message {
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

#[derive(Serialize, Deserialize)]
enum Frame<C, R> {
    Call(u64, C),
    /// The caller has stopped waiting.
    Cancel(u64),
    Reply(u64, R),
}

pub enum Served<R> {
    Now(R),
    /// It is dropped if the caller stops waiting, or goes.
    Later(Pin<Box<dyn Future<Output = R> + Send>>),
}

impl<R> Served<R> {
    pub fn later(work: impl Future<Output = R> + Send + 'static) -> Self {
        Self::Later(Box::pin(work))
    }
}

/// One end, which makes the calls `Out` and serves the calls `In`.
pub struct Link<Out: Call, In: Call> {
    unsent: Mutex<Vec<u8>>,
    has_unsent: Notify,
    callers: Mutex<Callers<Out::Reply>>,
    serves: PhantomData<fn(In)>,
}

struct Callers<R> {
    waiting: HashMap<u64, oneshot::Sender<R>>,
    last_id: u64,
    is_closed: bool,
}

/// Cancels its call when it is dropped before the reply.
struct Outstanding<Out: Call, In: Call> {
    link: Arc<Link<Out, In>>,
    id: u64,
}

impl<Out: Call, In: Call> Drop for Outstanding<Out, In> {
    fn drop(&mut self) {
        if lock(&self.link.callers).waiting.remove(&self.id).is_some() {
            let _ = self.link.queue(&Frame::Cancel(self.id));
        }
    }
}

/// Fails the calls that still wait, when the link is no longer served.
struct Closing<'a, R>(&'a Mutex<Callers<R>>);

impl<R> Drop for Closing<'_, R> {
    fn drop(&mut self) {
        let mut callers = lock(self.0);
        callers.is_closed = true;
        callers.waiting.clear();
    }
}

impl<Out: Call + 'static, In: Call + 'static> Link<Out, In> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            unsent: Mutex::default(),
            has_unsent: Notify::new(),
            callers: Mutex::new(Callers {
                waiting: HashMap::new(),
                last_id: 0,
                is_closed: false,
            }),
            serves: PhantomData,
        })
    }

    /// The call takes its place in the order of frames at once, and not when it is first awaited.
    pub fn call(
        self: &Arc<Self>,
        call: &Out,
    ) -> impl Future<Output = Result<Out::Reply>> + use<Out, In> {
        let (sender, reply) = oneshot::channel();
        let mut callers = lock(&self.callers);
        callers.last_id += 1;
        let id = callers.last_id;
        let queued = self.queue(&Frame::Call(id, call));
        if queued.is_ok() && !callers.is_closed {
            callers.waiting.insert(id, sender);
        }
        let outstanding = Outstanding {
            link: self.clone(),
            id,
        };
        async move {
            let _outstanding = outstanding;
            queued?;
            reply.await.ok().context("the other process has ended")
        }
    }

    /// Carries frames until the other end goes. It is an error if that end breaks the protocol,
    /// or if `answer` fails.
    pub async fn serve(
        self: Arc<Self>,
        mut socket: UnixStream,
        answer: impl FnMut(In) -> Result<Served<In::Reply>>,
    ) -> Result<()> {
        let _closing = Closing(&self.callers);
        let (from, to) = socket.split();
        let ended = tokio::select! {
            biased;
            ended = self.read(from, answer) => ended,
            ended = self.write(to) => ended,
        };
        let Err(error) = ended;
        match error.downcast_ref().map(std::io::Error::kind) {
            Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                Ok(())
            }
            _ => Err(error),
        }
    }

    async fn read(
        self: &Arc<Self>,
        from: ReadHalf<'_>,
        mut answer: impl FnMut(In) -> Result<Served<In::Reply>>,
    ) -> Result<Infallible> {
        let mut from = BufReader::with_capacity(READ_BUFFER_BYTES, from);
        let mut tasks = JoinSet::new();
        let mut open: HashMap<u64, AbortHandle> = HashMap::new();
        let mut json = Vec::new();
        loop {
            let length = from.read_u32_le().await? as usize;
            ensure!(length <= In::MAX_BYTES, "a message is too large");
            json.resize(length, 0);
            from.read_exact(&mut json).await?;
            while let Some(ended) = tasks.try_join_next() {
                if let Ok(id) = ended {
                    open.remove(&id);
                }
            }
            match serde_json::from_slice(&json).context("a message is of no known kind")? {
                Frame::<In, Out::Reply>::Reply(id, reply) => {
                    if let Some(caller) = lock(&self.callers).waiting.remove(&id) {
                        let _ = caller.send(reply);
                    }
                }
                Frame::Cancel(id) => {
                    if let Some(task) = open.remove(&id) {
                        task.abort();
                    }
                }
                Frame::Call(id, call) => match answer(call)? {
                    Served::Now(reply) => self.queue(&Frame::Reply(id, &reply))?,
                    Served::Later(work) => {
                        ensure!(tasks.len() < MOST_OPEN_CALLS, "too many calls are open");
                        let link = self.clone();
                        let task = tasks.spawn(async move {
                            let _ = link.queue(&Frame::Reply(id, &work.await));
                            id
                        });
                        open.insert(id, task);
                    }
                },
            }
        }
    }

    async fn write(&self, mut to: WriteHalf<'_>) -> Result<Infallible> {
        let mut sending = Vec::new();
        loop {
            self.has_unsent.notified().await;
            std::mem::swap(&mut sending, &mut lock(&self.unsent));
            to.write_all(&sending).await?;
            sending.clear();
        }
    }
}

impl<Out: Call, In: Call> Link<Out, In> {
    fn queue(&self, frame: &Frame<&Out, &In::Reply>) -> Result<()> {
        let mut json = Vec::with_capacity(512);
        serde_json::to_writer(&mut json, frame)?;
        ensure!(json.len() <= Out::MAX_BYTES, "a message is too large");
        let mut unsent = lock(&self.unsent);
        ensure!(
            unsent.len() < MOST_UNSENT_BYTES,
            "the other process does not listen"
        );
        let header: [u8; HEADER_BYTES] = u32::try_from(json.len())?.to_le_bytes();
        unsent.extend_from_slice(&header);
        unsent.extend_from_slice(&json);
        self.has_unsent.notify_one();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize, Deserialize)]
    enum Known {
        Double(u32),
        Never,
    }

    impl Message for Known {
        const MAX_BYTES: usize = 100;
    }

    impl Call for Known {
        type Reply = u32;
    }

    type End = Link<Known, Known>;

    #[tokio::test]
    async fn a_call_waits_behind_no_other_and_is_cancelled_with_its_caller() {
        let (one, other) = UnixStream::pair().unwrap();
        let (alive, dropped) = oneshot::channel::<()>();
        let mut alive = Some(alive);
        let answer = move |call| match call {
            Known::Double(number) => Ok(Served::Now(2 * number)),
            Known::Never => {
                let alive = alive.take();
                Ok(Served::later(async move {
                    let _alive = alive;
                    std::future::pending().await
                }))
            }
        };
        let server = tokio::spawn(End::new().serve(other, answer));
        let caller = End::new();
        tokio::spawn(caller.clone().serve(one, |_| Ok(Served::Now(0))));

        let never = caller.call(&Known::Never);
        assert_eq!(caller.call(&Known::Double(21)).await.unwrap(), 42);
        drop(never);
        assert!(dropped.await.is_err());

        let never = caller.call(&Known::Never);
        server.abort();
        assert!(never.await.is_err());
        assert!(caller.call(&Known::Double(1)).await.is_err());
    }

    #[tokio::test]
    async fn any_other_frame_ends_the_link() {
        for (length, json, cause) in [
            (101, "", "too large"),
            (20, r#"{"Call":[1,"Other"]}"#, "no known kind"),
            (16, r#"{"Reply":[1,""]}"#, "no known kind"),
        ] {
            let (mut one, other) = UnixStream::pair().unwrap();
            one.write_u32_le(length).await.unwrap();
            one.write_all(json.as_bytes()).await.unwrap();
            let served = End::new().serve(other, |_| Ok(Served::Now(0))).await;
            assert!(served.unwrap_err().to_string().contains(cause), "{json}");
        }
    }
}
