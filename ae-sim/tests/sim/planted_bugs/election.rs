//! Five nodes elect a leader, which serves while a quorum acknowledges its heartbeats. With the bug one follower
//! is enough, which shows only if the leader is in a minority that has another node.

use std::net::SocketAddr;

use ae_core::Time;
use ae_net::Udp;

use super::lease::{decode_numbers, encode_numbers};
use super::{assert_is_found, assert_passes};
use crate::support::*;

const NODE_COUNT: u8 = 5;
const MAJORITY: usize = 3;
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
const LEADER_LEASE: Duration = Duration::from_millis(250);

/// A node neither votes nor stands for this long after a heartbeat, which is longer than the lease.
const ELECTION_TIMEOUT: Duration = Duration::from_millis(300);

const VOTE_REQUEST: u64 = 0;
const VOTE: u64 = 1;
const HEARTBEAT: u64 = 2;
const HEARTBEAT_ACK: u64 = 3;

struct Node {
    id: u8,
    socket: Udp,
    /// It survives a restart. The node has voted in this term.
    term: Rc<Cell<u64>>,
    /// The nodes that have voted for this one in its term.
    voters: BTreeSet<SocketAddr>,
    last_heartbeat_time: Time,
    /// For each follower, when the last heartbeat that it has acknowledged was sent.
    acknowledged_times: std::collections::BTreeMap<SocketAddr, Time>,
}

fn get_node_address(id: u8) -> SocketAddr {
    ([192, 0, 2, id + 1], 7).into()
}

impl Node {
    fn broadcast(&self, el: &mut EventLoop<Self>, kind: u64) {
        let message = encode_numbers([kind, self.term.get(), el.now().as_nanos()]);
        for id in (0..NODE_COUNT).filter(|&id| id != self.id) {
            el.send_to(self.socket, get_node_address(id), &message);
        }
    }

    fn enter_term(&mut self, term: u64) {
        self.term.set(term);
        self.voters.clear();
        self.acknowledged_times.clear();
    }

    fn handle_message(&mut self, el: &mut EventLoop<Self>, bytes: &[u8], sender: SocketAddr) {
        let [kind, term, send_nanos] = decode_numbers(bytes);
        let has_leader = el.now() < self.last_heartbeat_time + ELECTION_TIMEOUT;
        match kind {
            VOTE_REQUEST if term > self.term.get() && !has_leader => {
                self.enter_term(term);
                el.send_to(self.socket, sender, encode_numbers([VOTE, term, 0]));
            }
            HEARTBEAT if term >= self.term.get() => {
                self.enter_term(term);
                self.last_heartbeat_time = el.now();
                el.send_to(self.socket, sender, encode_numbers([HEARTBEAT_ACK, term, send_nanos]));
            }
            VOTE if term == self.term.get() && !self.voters.is_empty() => {
                self.voters.insert(sender);
            }
            HEARTBEAT_ACK if term == self.term.get() => {
                self.acknowledged_times.insert(sender, Time::from_nanos(send_nanos));
            }
            _ => {}
        }
    }

    /// Returns `true` if this node serves as the leader.
    fn handle_tick(&mut self, el: &mut EventLoop<Self>, has_bug: bool) -> bool {
        let now = el.now();
        if self.voters.len() < MAJORITY {
            if now >= self.last_heartbeat_time + ELECTION_TIMEOUT && fastrand::u8(..4) == 0 {
                self.enter_term(self.term.get() + 1);
                self.voters.insert(get_node_address(self.id));
                self.broadcast(el, VOTE_REQUEST);
            }
            return false;
        }
        self.last_heartbeat_time = now;
        self.broadcast(el, HEARTBEAT);
        let follower_count =
            self.acknowledged_times.values().filter(|&&time| now < time + LEADER_LEASE).count();
        follower_count + 1 >= if has_bug { 2 } else { MAJORITY }
    }
}

fn run_cluster(sim: &mut Sim, has_bug: bool) {
    let last_served_term = Rc::new(Cell::new(0));
    for id in 0..NODE_COUNT {
        let term = Rc::new(Cell::new(0));
        let last_served_term = Rc::clone(&last_served_term);
        sim.host(&get_node_address(id).ip().to_string(), move |el| {
            let socket = el.bind_udp("0.0.0.0:7", |el, node: &mut Node, _, bytes, peer| {
                node.handle_message(el, bytes, peer.address);
            })?;
            let last_served_term = Rc::clone(&last_served_term);
            el.create_time_event(u32::from(id) * 10 * MILLISECOND, move |el, node, _| {
                if node.handle_tick(el, has_bug) {
                    let term = node.term.get();
                    assert!(last_served_term.replace(term) <= term, "a stale leader serves");
                }
                Rearm::Every(HEARTBEAT_INTERVAL)
            });
            Ok(Node {
                id,
                socket,
                term: Rc::clone(&term),
                voters: BTreeSet::new(),
                last_heartbeat_time: el.now(),
                acknowledged_times: Default::default(),
            })
        });
    }
    sim.run_for(5 * SECOND);
    assert!(last_served_term.get() > 0, "no leader is elected");
    sim.run_with_faults(20 * SECOND, &Faults::all());
}

#[test]
fn stale_leader_among_five_is_found() {
    assert_is_found("a stale leader serves", |sim| run_cluster(sim, true));
}

#[test]
fn fixed_election_passes() {
    assert_passes(|sim| run_cluster(sim, false));
}
