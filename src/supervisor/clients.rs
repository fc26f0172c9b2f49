//! The supervisor's end of the control socket. It never waits for a client: one that is slow to ask
//! or to read is served a part at a time, and one that misbehaves is dropped.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::PollFlags;
use serde_json::Value;

use super::control::{Request, Response};
use crate::channel::{Channel, Incoming, Outgoing};
use crate::wait::{self, WaitSet};

/// Further ones wait in the socket's queue.
const MOST_CLIENTS: usize = 128;
/// For a request to arrive, and again for its response to be read.
const PATIENCE: Duration = Duration::from_secs(10);

pub type Connection = Channel<Response, Request>;

pub struct Clients {
    listener: UnixListener,
    clients: BTreeMap<u64, Client>,
    next_id: u64,
}

struct Client {
    connection: Connection,
    transfer: Transfer,
    deadline: Instant,
}

enum Transfer {
    Request(Incoming),
    Response(Outgoing<Response>),
}

pub enum Event {
    Connected,
    Ready(u64),
    TimedOut(u64),
}

impl Clients {
    pub fn new(listener: UnixListener) -> Self {
        Self {
            listener,
            clients: BTreeMap::new(),
            next_id: 0,
        }
    }

    pub fn wait_set(&self) -> WaitSet<'_, Event> {
        let mut set = WaitSet::default();
        for (&id, client) in &self.clients {
            let flags = match client.transfer {
                Transfer::Request(_) => PollFlags::POLLIN,
                Transfer::Response(_) => PollFlags::POLLOUT,
            };
            set.on(client.connection.as_fd(), flags, Event::Ready(id));
            set.at(client.deadline, Event::TimedOut(id));
        }
        if self.clients.len() < MOST_CLIENTS {
            set.on_readable(self.listener.as_fd(), Event::Connected);
        }
        set
    }

    /// Gives a request once it is complete.
    pub fn handle(&mut self, event: Event) -> Option<(Connection, Request)> {
        match event {
            Event::Connected => {
                let (socket, _) = self.listener.accept().ok()?;
                let id = self.add(Channel::new(socket), Transfer::Request(Incoming::default()));
                self.advance(id)
            }
            Event::Ready(id) => self.advance(id),
            Event::TimedOut(id) => {
                self.clients.remove(&id);
                None
            }
        }
    }

    pub fn respond(&mut self, connection: Connection, result: Result<Value>) {
        let response = Response(result.map_err(|error| format!("{error:#}")));
        if let Ok(response) = Outgoing::new(&response) {
            let id = self.add(connection, Transfer::Response(response));
            self.advance(id);
        }
    }

    fn add(&mut self, connection: Connection, transfer: Transfer) -> u64 {
        let client = Client {
            connection,
            transfer,
            deadline: Instant::now() + PATIENCE,
        };
        self.next_id += 1;
        self.clients.insert(self.next_id, client);
        self.next_id
    }

    fn advance(&mut self, id: u64) -> Option<(Connection, Request)> {
        let mut client = self.clients.remove(&id)?;
        let is_unfinished = match &mut client.transfer {
            Transfer::Request(incoming) => match client.connection.try_receive(incoming) {
                Ok(Poll::Pending) => true,
                Ok(Poll::Ready(Some(request))) if is_still_wanted(&client.connection, &request) => {
                    return Some((client.connection, request));
                }
                Ok(Poll::Ready(_)) | Err(_) => false,
            },
            Transfer::Response(outgoing) => {
                matches!(client.connection.try_send(outgoing), Ok(Poll::Pending))
            }
        };
        if is_unfinished {
            self.clients.insert(id, client);
        }
        None
    }
}

/// A client that has given up has told its user that the request failed. Stopping is always safe.
fn is_still_wanted(connection: &Connection, request: &Request) -> bool {
    matches!(request, Request::Stop) || !wait::has_hung_up(connection.as_fd())
}
