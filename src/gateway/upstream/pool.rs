//! Idle connections to upstreams.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use hyper::client::conn::http1::SendRequest;

use super::Destination;
use crate::gateway::{Body, BoxError};
use crate::sync::lock;

const MOST_IDLE: usize = 1024;
const IDLE_FOR: Duration = Duration::from_secs(30);
/// A connection whose answer is complete is ready at once, unless its upload is still going.
const READY_WITHIN: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Idle {
    /// Newest last.
    senders: HashMap<Destination, Vec<(Instant, SendRequest<Body>)>>,
    count: usize,
}

#[derive(Default)]
pub struct Pool(Mutex<Idle>);

impl Pool {
    pub async fn take(&self, destination: &Destination) -> Option<SendRequest<Body>> {
        loop {
            let (since, mut sender) = self.pop(destination)?;
            if since.elapsed() < IDLE_FOR
                && (sender.is_ready()
                    || matches!(
                        tokio::time::timeout(READY_WITHIN, sender.ready()).await,
                        Ok(Ok(()))
                    ))
            {
                return Some(sender);
            }
        }
    }

    fn pop(&self, destination: &Destination) -> Option<(Instant, SendRequest<Body>)> {
        let mut idle = lock(&self.0);
        let newest = idle.senders.get_mut(destination)?.pop()?;
        idle.count -= 1;
        Some(newest)
    }

    fn put(&self, destination: Destination, sender: SendRequest<Body>) {
        let mut idle = lock(&self.0);
        if idle.count.max(idle.senders.len()) >= MOST_IDLE {
            // Down to half or less, so that this is rare.
            let each = MOST_IDLE / 2 / idle.senders.len();
            idle.senders.retain(|_, senders| {
                senders.drain(..senders.len().saturating_sub(each));
                !senders.is_empty()
            });
            idle.count = idle.senders.values().map(Vec::len).sum();
        }
        idle.senders
            .entry(destination)
            .or_default()
            .push((Instant::now(), sender));
        idle.count += 1;
    }

    pub fn clear(&self) {
        *lock(&self.0) = Idle::default();
    }

    /// Wraps an answer's body so that, once it has all been read, its connection is used again.
    pub fn return_after(
        self: Arc<Self>,
        body: Incoming,
        destination: Destination,
        sender: SendRequest<Body>,
    ) -> Returning {
        let mut returning = Returning {
            body,
            borrowed: Some((self, destination, sender)),
        };
        if returning.body.is_end_stream() {
            returning.give_back();
        }
        returning
    }
}

pub struct Returning {
    body: Incoming,
    borrowed: Option<(Arc<Pool>, Destination, SendRequest<Body>)>,
}

impl Returning {
    fn give_back(&mut self) {
        if let Some((pool, destination, sender)) = self
            .borrowed
            .take()
            .filter(|(.., sender)| !sender.is_closed())
        {
            pool.put(destination, sender);
        }
    }
}

impl hyper::body::Body for Returning {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)?);
        if frame.is_none() || self.body.is_end_stream() {
            self.give_back();
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
