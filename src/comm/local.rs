//! Collectives between the threads of one process, in host memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{Collective, Communicator, Traffic};
use crate::error::{Error, Result, ensure};
use crate::memory::{DType, Device, View};
use crate::topology::{Axis, Topology};

/// A communicator for each rank of one pipeline stage, to be moved to that rank's thread.
///
/// A wait ends with an error as soon as it cannot succeed: a rank has failed or been dropped, the members disagree
/// about the collective, or all ranks are waiting. Otherwise it ends after `timeout`. Every later call then fails.
pub fn local_ranks(topology: &Topology, timeout: Duration) -> Vec<impl Communicator + use<>> {
    let hub = Hub::new(*topology, timeout);
    (0..topology.stage_size()).map(|rank| Local::new(&hub, rank)).collect()
}

/// One member's contribution. It is a copy, so a failed rank can never leave its peers reading freed memory.
struct Post {
    name: &'static str,
    axis: Axis,
    bytes: Vec<u8>,
    shares: Vec<Range<usize>>,
}

#[derive(Default)]
struct Rank {
    /// What other ranks have sent it, oldest first, with the sender.
    inbox: VecDeque<(usize, Arc<Post>)>,
    /// The rank that it is blocked on, and in which collective.
    awaits: Option<(usize, &'static str)>,
    /// It will send nothing more.
    done: bool,
}

struct State {
    ranks: Vec<Rank>,
    failure: Option<String>,
}

pub(crate) struct Hub {
    topology: Topology,
    timeout: Duration,
    state: Mutex<State>,
    wakers: Vec<Condvar>,
}

impl Hub {
    pub fn new(topology: Topology, timeout: Duration) -> Arc<Self> {
        let ranks = 0..topology.stage_size();
        let state =
            Mutex::new(State { ranks: ranks.clone().map(|_| Rank::default()).collect(), failure: None });
        Arc::new(Self { topology, timeout, state, wakers: ranks.map(|_| Condvar::new()).collect() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forgets the last round, failed or not. No rank may be inside a call.
    pub fn reset(&self) {
        let mut state = self.lock();
        state.failure = None;
        state.ranks.iter_mut().for_each(|rank| *rank = Rank::default());
    }

    /// Records that `rank` will send nothing more, so that nobody waits for it.
    pub fn finish(&self, rank: usize) {
        let mut state = self.lock();
        state.ranks[rank].done = true;
        let waiting = state
            .ranks
            .iter()
            .zip(&self.wakers)
            .filter(|(peer, _)| peer.awaits.is_some_and(|(on, _)| on == rank));
        waiting.for_each(|(_, waker)| waker.notify_one());
    }

    /// Records the first failure, and returns it.
    fn fail(&self, state: &mut State, reason: String) -> String {
        self.wakers.iter().for_each(Condvar::notify_one);
        state.failure.get_or_insert(reason).clone()
    }

    /// The oldest post from `sender` to `rank`.
    fn take(
        &self,
        rank: usize,
        sender: usize,
        name: &'static str,
        deadline: Option<Instant>,
    ) -> Result<Arc<Post>, String> {
        let mut state = self.lock();
        loop {
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            let own = &mut state.ranks[rank];
            let place = own.inbox.iter().position(|&(from, _)| from == sender);
            if let Some((_, post)) = place.and_then(|place| own.inbox.remove(place)) {
                return Ok(post);
            }
            own.awaits = Some((sender, name));
            let left =
                deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            let late = left
                .is_zero()
                .then(|| format!("rank {sender} did not join `{name}` within {:?}", self.timeout));
            if let Some(reason) = state.stalemate(rank).or(late) {
                return Err(self.fail(&mut state, reason));
            }
            state = self.wakers[rank].wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

impl State {
    /// Why `rank` would wait for ever: the rank it awaits is done, or the waits go round in a circle.
    fn stalemate(&self, rank: usize) -> Option<String> {
        let (sender, name) = self.ranks[rank].awaits?;
        if self.ranks[sender].done {
            return Some(format!("rank {sender} left without joining `{name}`"));
        }
        let chain =
            std::iter::successors(Some(sender), |&peer| self.ranks[peer].awaits.map(|(next, _)| next));
        let circular = chain.take(self.ranks.len()).any(|peer| peer == rank);
        let (_, other) = self.ranks[sender].awaits.filter(|_| circular)?;
        Some(format!(
            "ranks disagree: rank {rank} waits in `{name}` for rank {sender}, which waits in `{other}`"
        ))
    }
}

pub(crate) struct Local {
    hub: Arc<Hub>,
    rank: usize,
    traffic: Traffic,
    /// This rank's earlier posts, whose memory is reused once every member has read them.
    posts: Vec<Arc<Post>>,
}

impl Local {
    pub fn new(hub: &Arc<Hub>, rank: usize) -> Self {
        Self { hub: Arc::clone(hub), rank, traffic: Traffic::default(), posts: Vec::new() }
    }

    fn post(&mut self, collective: &Collective<'_>) -> Result<Arc<Post>> {
        let Collective { name, axis, size, send, .. } = *collective;
        let free = self.posts.iter().position(|post| Arc::strong_count(post) == 1).unwrap_or_else(|| {
            self.posts.push(Arc::new(Post { name, axis, bytes: Vec::new(), shares: Vec::new() }));
            self.posts.len() - 1
        });
        let post = Arc::get_mut(&mut self.posts[free]).expect("no member holds it");
        post.name = name;
        post.axis = axis;
        let bytes = send.extent();
        let purpose = || format!("the collective `{name}`");
        let growth = bytes.saturating_sub(post.bytes.len());
        post.bytes.try_reserve_exact(growth).map_err(|_| Error::OutOfMemory { bytes, purpose: purpose() })?;
        post.bytes.resize(bytes, 0);
        View::of_bytes_mut(&mut post.bytes).copy_from(&send.dense_at(0, DType::I8, &[bytes])?);
        post.shares.clear();
        post.shares.extend((0..size).map(|member| collective.send_range(member)));
        Ok(Arc::clone(&self.posts[free]))
    }

    fn check(&self, collective: &Collective<'_>) -> Result<()> {
        let group = self.hub.topology.group(collective.axis, self.rank);
        let in_stage = group.ranks().all(|rank| rank < self.hub.wakers.len());
        let matches = in_stage && (group.size(), group.index()) == (collective.size, collective.index);
        ensure!(matches, "communicator", "was made for another rank or topology than `{}`", collective.name);
        collective.send.expect_on("send", Device::Host)?;
        Device::Host.output("recv", collective.recv, DType::I8, &[collective.recv.extent()])
    }
}

impl Communicator for Local {
    fn max_in_flight(&self) -> usize {
        usize::MAX
    }

    fn start(&mut self, collective: &Collective<'_>) -> Result<()> {
        self.check(collective)?;
        let post = self.post(collective)?;
        let mut state = self.hub.lock();
        if let Some(failure) = &state.failure {
            return Err(Error::collective(collective.name, failure));
        }
        for member in self.hub.topology.group(collective.axis, self.rank).ranks() {
            let peer = &mut state.ranks[member];
            peer.inbox.push_back((self.rank, Arc::clone(&post)));
            if peer.awaits.take_if(|(sender, _)| *sender == self.rank).is_some() {
                self.hub.wakers[member].notify_one();
            }
        }
        Ok(())
    }

    fn wait(&mut self, collective: &Collective<'_>) -> Result<()> {
        self.check(collective)?;
        let (Collective { name, axis, index, recv, .. }, rank) = (*collective, self.rank);
        let deadline = Instant::now().checked_add(self.hub.timeout);
        for (member, sender) in self.hub.topology.group(axis, rank).ranks().enumerate() {
            let post = self
                .hub
                .take(rank, sender, name, deadline)
                .map_err(|reason| Error::collective(name, reason))?;
            let share = post.shares.get(index).and_then(|share| post.bytes.get(share.clone()));
            let target = collective.recv_range(member);
            let Some(share) =
                share.filter(|share| (post.name, post.axis, share.len()) == (name, axis, target.len()))
            else {
                let describe =
                    |bytes: usize, name, axis: Axis| format!("{bytes} bytes of `{name}` on {}", axis.name());
                let wanted = describe(target.len(), name, axis);
                let sent = describe(share.map_or(0, <[u8]>::len), post.name, post.axis);
                let reason =
                    format!("ranks disagree: rank {rank} expects {wanted}, but rank {sender} sent {sent}");
                return Err(Error::collective(name, self.hub.fail(&mut self.hub.lock(), reason)));
            };
            recv.narrow(0, target)?.copy_from(&View::of_bytes(share));
        }
        self.traffic.count(collective);
        Ok(())
    }

    fn abort(&mut self, cause: &Error) {
        self.hub.fail(&mut self.hub.lock(), format!("rank {} failed: {cause}", self.rank));
    }

    fn traffic(&self) -> Traffic {
        self.traffic
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.hub.finish(self.rank);
    }
}
