//! Ports on the host's loopback that lead to a server inside.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinHandle;

use super::connection::reset;
use super::listen::{accept_all, stop};
use super::{Gateway, relay};
use crate::policy::network::Publish;
use crate::sync::lock;

/// The listener for each port outside. Where it leads is read from the policy each time.
#[derive(Default)]
pub struct Published(Mutex<HashMap<u16, JoinHandle<()>>>);

impl Gateway {
    pub(super) fn open_published(self: &Arc<Self>, wanted: &[Publish]) -> Result<()> {
        let mut published = lock(&self.published.0);
        for &ports @ Publish { outside, inside } in wanted {
            if published.contains_key(&outside) {
                continue;
            }
            let listener = self.supervisor.publish(ports).with_context(|| {
                format!("cannot publish on the host's port {outside} (choose another, as in HOSTPORT:{inside})")
            })?;
            let gateway = self.clone();
            published.insert(
                outside,
                accept_all(listener, move |visitor| gateway.admit(visitor, outside))?,
            );
        }
        Ok(())
    }

    pub(super) async fn close_unpublished(&self, wanted: &[Publish]) {
        let unwanted =
            |port: &u16, _: &mut _| !wanted.iter().any(|publish| publish.outside == *port);
        let closing: Vec<_> = lock(&self.published.0).extract_if(unwanted).collect();
        for (_, task) in closing {
            stop(task).await;
        }
    }

    fn admit(self: &Arc<Self>, mut visitor: TcpStream, outside: u16) {
        let policy = self.supervisor.policy();
        let publish = policy
            .profile
            .network
            .publish
            .iter()
            .rfind(|publish| publish.outside == outside);
        let Some(&Publish { inside, .. }) = publish.filter(|_| self.open.count() < self.open.limit)
        else {
            return reset(&visitor);
        };
        let gateway = self.clone();
        self.open.spawn(None, async move {
            // A server that was told `localhost` may have taken either.
            for address in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()] {
                if let Ok(mut server) = gateway.connect_inside(address, inside).await {
                    return relay::both_ways(&mut visitor, &mut server).await;
                }
            }
            reset(&visitor);
        });
    }

    async fn connect_inside(&self, address: IpAddr, port: u16) -> Result<TcpStream> {
        let socket = self.supervisor.unconnected_inside(address.is_ipv6())?;
        socket.set_nodelay(true)?;
        Ok(TcpSocket::from_std_stream(socket)
            .connect((address, port).into())
            .await?)
    }
}
