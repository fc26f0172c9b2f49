//! The sandbox's resolver. It never asks anyone: every name but its own loopback's gets a made-up
//! address, a denied one too, so that the program connects and can be told why not.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use tokio::net::UdpSocket;

use super::Gateway;
use super::protocol::Errand;
use crate::gate::{Layer, Question};
use crate::policy::host::{Host, Target};
use crate::policy::network::WEB_PORTS;
use crate::policy::{Decision, RuleName, Verdict};
use crate::sync::lock;

const LARGEST_QUERY: usize = 1232;
const TTL_SECONDS: u32 = 60;

pub async fn serve(gateway: Arc<Gateway>, socket: UdpSocket) {
    let mut packet = [0; LARGEST_QUERY];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut packet).await else {
            continue;
        };
        if let Some(Ok(answer)) = answer(&gateway, &packet[..length])
            .await
            .as_ref()
            .map(Message::to_vec)
        {
            let _ = socket.send_to(&answer, client).await;
        }
    }
}

async fn answer(gateway: &Arc<Gateway>, packet: &[u8]) -> Option<Message> {
    let id = u16::from_be_bytes(*packet.first_chunk()?);
    let Ok(request) = Message::from_vec(packet) else {
        return Some(Message::error_msg(id, OpCode::Query, ResponseCode::FormErr));
    };
    if request.metadata.message_type != MessageType::Query {
        return None;
    }
    let ([query], OpCode::Query) = (&request.queries[..], request.metadata.op_code) else {
        return Some(Message::error_msg(
            id,
            request.metadata.op_code,
            ResponseCode::NotImp,
        ));
    };
    let mut answer = Message::response(id, OpCode::Query);
    answer.metadata.recursion_desired = request.metadata.recursion_desired;
    answer.metadata.recursion_available = true;
    answer.add_query(query.clone());
    let Some(host) = host_in(query) else {
        answer.metadata.response_code = ResponseCode::NXDomain;
        return Some(answer);
    };
    let data = match (
        query.query_type(),
        host == Host::LOOPBACK,
        gateway.look_up(host).await,
    ) {
        (RecordType::A, _, address) => Some(RData::A(address.into())),
        // For a program that asks for IPv6 alone. One that asks for both finds the name in /etc/hosts.
        (RecordType::AAAA, true, _) => Some(RData::AAAA(Ipv6Addr::LOCALHOST.into())),
        _ => None,
    };
    answer
        .add_answers(data.map(|data| Record::from_rdata(query.name().clone(), TTL_SECONDS, data)));
    Some(answer)
}

fn host_in(query: &Query) -> Option<Host> {
    let is_forward = query.query_class() == DNSClass::IN && query.query_type() != RecordType::PTR;
    let is_name = |host: &Host| matches!(host, Host::Name(_)) || query.name().is_localhost();
    // A dot or an odd byte within a label comes out escaped, and so does not parse.
    query
        .name()
        .to_ascii()
        .parse()
        .ok()
        .filter(|host| is_forward && is_name(host))
}

impl Gateway {
    async fn look_up(self: &Arc<Self>, host: Host) -> Ipv4Addr {
        let policy = self.supervisor.policy();
        let network = &policy.profile.network;
        let targets = WEB_PORTS.map(|port| Target {
            host: host.clone(),
            port,
        });
        let leads_nowhere = || {
            network.open_ports(&host).is_empty()
                && targets.iter().all(|to| self.handler(&policy, to).is_none())
        };
        if host == Host::LOOPBACK || (host.is_local() && leads_nowhere()) {
            return Ipv4Addr::LOCALHOST;
        }
        let known = lock(&self.names).address(&host);
        let address = match known {
            Some(address) => address,
            None => {
                let proposed = network.access(&targets[1]).connection();
                let denied = proposed.verdict == Verdict::Deny && leads_nowhere();
                if denied {
                    // On a port where the gateway does not listen, this is all that it sees.
                    let question = Question::new(Layer::Network, format!("lookup of {host}"));
                    let reason = format!(
                        "{}; for a port other than 80 and 443, allow HOST:PORT",
                        proposed.reason
                    );
                    let denial = Decision {
                        rule: RuleName::NetworkLookup,
                        reason,
                        ..proposed
                    };
                    self.supervisor
                        .decide(
                            &Question {
                                host: Some(host.clone()),
                                ..question
                            },
                            denial,
                        )
                        .await;
                }
                // The supervisor keeps the same table, for the next gateway if this one fails.
                let _ = self.supervisor.tell(&Errand::Named {
                    host: host.clone(),
                    is_allowed: !denied,
                });
                lock(&self.names).add(host.clone(), !denied)
            }
        };
        self.listen_for_name(network, &host, address).await;
        address
    }
}
