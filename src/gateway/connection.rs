//! One connection from inside: where it is going, and whether it is refused, inspected or tunnelled.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::BytesMut;
use tokio::net::TcpStream;

use super::open::{Connection, Use};
use super::reply::Refusal;
use super::serve::Answer;
use super::upstream::{Destination, Failure};
use super::{Gateway, Origin, question, tunnel};
use crate::gate::Question;
use crate::policy::access::Access;
use crate::policy::host::{Host, Target};
use crate::policy::{Decision, RuleName, Verdict};
use crate::sandbox::network::GATEWAY_RANGE;
use crate::sync::lock;

impl Gateway {
    pub(super) fn accept(self: &Arc<Self>, client: TcpStream) {
        let Some(target) = client
            .local_addr()
            .ok()
            .and_then(|dialled| self.target_at(dialled))
        else {
            return reset(&client);
        };
        let gateway = self.clone();
        if self.open.count() >= self.open.limit {
            reset(&client);
            let denial = Decision::deny(
                RuleName::NetworkLimit,
                format!("{} connections are open already", self.open.limit),
            );
            tokio::spawn(async move {
                gateway
                    .supervisor
                    .decide(&about_connection(&target), denial)
                    .await
            });
            return;
        }
        let connection = Connection::new(target);
        self.open
            .spawn(Some(connection.clone()), gateway.carry(connection, client));
    }

    /// `None` for what was meant for a server inside, or for a name that has been forgotten.
    fn target_at(&self, dialled: SocketAddr) -> Option<Target> {
        let host = match dialled.ip().to_canonical() {
            IpAddr::V4(address) if GATEWAY_RANGE.contains(&address) => {
                lock(&self.names).host(address)?.clone()
            }
            address => Host::from(address),
        };
        let target = Target {
            host,
            port: dialled.port(),
        };
        let has_rule = || {
            !self
                .supervisor
                .policy()
                .profile
                .network
                .access(&target)
                .rules()
                .is_empty()
        };
        (!target.host.is_loopback() || has_rule()).then_some(target)
    }

    async fn carry(self: Arc<Self>, connection: Arc<Connection>, mut client: TcpStream) {
        let mut unread = BytesMut::new();
        let answer = match self.open_tunnel(&connection).await {
            Ok(Some(server)) => {
                match tunnel::run(&mut client, &mut unread, server, &connection).await {
                    Ok(()) => return,
                    Err(denial) => Answer::Refuse(
                        self.refuse(&about_connection(&connection.target), denial)
                            .await,
                    ),
                }
            }
            Ok(None) => Answer::Inspect,
            Err(refusal) => Answer::Refuse(refusal),
        };
        *lock(&connection.used_for) = if let Answer::Inspect = answer {
            Use::Waiting
        } else {
            Use::Refused
        };
        // Boxed, so that a tunnel does not carry the room for an HTTP server.
        Box::pin(self.serve(connection, client, unread, answer)).await;
    }

    /// Gives no tunnel if the connection is one whose requests are judged one by one.
    async fn open_tunnel(&self, connection: &Connection) -> Result<Option<TcpStream>, Refusal> {
        let policy = self.supervisor.policy();
        let target = &connection.target;
        let access = policy.profile.network.access(target);
        let proposed = access.connection();
        let destination = Destination::allowed_by(
            &access,
            Origin {
                target: target.clone(),
                tls: target.port != 80,
            },
        );
        // Proxies refuse CONNECT to port 80, and want each request handed to them.
        let by_request =
            access.is_inspected() || (target.port == 80 && self.upstream.uses_proxy(&destination));
        if self.handler(&policy, target).is_some() || (by_request && proposed.is_allowed()) {
            return Ok(None);
        }
        let (question, approved) = (about_connection(target), proposed.verdict == Verdict::Ask);
        self.permit(&question, proposed).await?;
        *lock(&connection.used_for) = Use::Tunnel {
            approved,
            address: None,
        };
        self.recheck(&policy, connection, &question).await?;
        let dialled = match self.upstream.dial(&destination).await {
            Ok(dialled) => dialled,
            Err(failure) => return Err(self.explain(&question, failure).await),
        };
        *lock(&connection.used_for) = Use::Tunnel {
            approved,
            address: dialled.resolved,
        };
        if let Err(denial) = self.taint_from(&access, target) {
            return Err(self.refuse(&question, denial).await);
        }
        Ok(Some(dialled.stream))
    }

    /// Raises the taint, unless the host is trusted. Nothing from it may be delivered on an error.
    pub(super) fn taint_from(&self, access: &Access, target: &Target) -> Result<(), Decision> {
        if access.is_trusted() {
            return Ok(());
        }
        let raised = self.supervisor.raise_taint(|| {
            let flag = target.trust_flag();
            format!("it received data from {target}, which is not trusted; {flag} trusts it")
        });
        raised.map_err(|error| {
            Decision::deny(
                RuleName::Taint,
                format!("the run's taint could not be stored: {error:#}"),
            )
        })
    }

    /// Asks the gate, and turns a denial into what the client is told.
    pub async fn permit(&self, question: &Question, proposed: Decision) -> Result<(), Refusal> {
        let decision = self.supervisor.decide(question, proposed).await;
        self.obey(question, decision)
    }

    pub fn obey(&self, question: &Question, decision: Decision) -> Result<(), Refusal> {
        if decision.is_allowed() {
            Ok(())
        } else {
            Err(self.refusal(question, &decision))
        }
    }

    pub async fn refuse(&self, question: &Question, denial: Decision) -> Refusal {
        self.refusal(question, &self.supervisor.decide(question, denial).await)
    }

    fn refusal(&self, question: &Question, denial: &Decision) -> Refusal {
        Refusal::denied(&question.subject, denial, &self.supervisor.sandbox)
    }

    /// What the client is told when the upstream could not, or must not, be reached.
    pub async fn explain(&self, question: &Question, failure: Failure) -> Refusal {
        match failure {
            Failure::Denied(denial) => self.refuse(question, denial).await,
            Failure::Failed(error) => Refusal::failed(&question.subject, &error),
        }
    }
}

pub(super) fn about_connection(target: &Target) -> Question {
    question(format!("connection to {target}"), target)
}

/// Makes closing the socket a reset, which no client mistakes for a complete answer.
pub(super) fn reset(socket: &TcpStream) {
    let _ = socket.set_zero_linger();
}
