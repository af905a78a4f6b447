//! Collectives over HCCL, between processes or between the threads of one.
//!
//! They run on a second stream of the NPU, beside the backend's work and one after another, and can be
//! captured in a graph. The host waits only while HCCL builds links: at a group's first collective of each kind,
//! and in a capture. HCCL reserves twice `HCCL_BUFFSIZE` of device memory for each axis.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::{Collective, Communicator, Pattern, Traffic};
use crate::backend::Backend;
use crate::backend::ascend::{Cann, Npu, Options};
use crate::cann::{Abort, Comm, MAX_IN_FLIGHT, Overlap, Queue, ROOT_INFO_BYTES, Shares};
use crate::error::{Error, Result, ensure};
use crate::topology::{Axis, Group, Topology};

/// The NPUs that one mesh of an A2 server joins.
const A2_SERVER_SIZE: usize = 8;

/// Joins `rank` to its group on each of [`Topology::collective_axes`]. Every rank of the stage must call it.
///
/// `broadcast` carries HCCL's root info, once for each axis: on the group's first member it must send the
/// bytes to the other members, and on those it must overwrite them with what was sent. HCCL then waits for
/// all members, for at most `HCCL_CONNECT_TIMEOUT`.
pub fn connect(
    npu: &Npu,
    topology: &Topology,
    rank: usize,
    broadcast: impl FnMut(Axis, Group, &mut [u8]) -> Result<()>,
) -> Result<Box<dyn Communicator>> {
    connect_on_servers(npu, topology, rank, None, broadcast)
}

/// `server_size` replaces what the chip says of how many consecutive ranks share a server.
fn connect_on_servers(
    npu: &Npu,
    topology: &Topology,
    rank: usize,
    server_size: Option<usize>,
    mut broadcast: impl FnMut(Axis, Group, &mut [u8]) -> Result<()>,
) -> Result<Box<dyn Communicator>> {
    topology.coordinates(rank)?;
    let queue = &npu.queue;
    let server_size = server_size.or(queue.libraries.is_a2().then_some(A2_SERVER_SIZE));
    let overlap = queue.run(|| Overlap::new(queue))?;
    let mut groups = Vec::new();
    for axis in topology.collective_axes() {
        let group = topology.group(axis, rank);
        let mut info =
            if group.index() == 0 { queue.run(|| Comm::root_info(queue))? } else { [0; ROOT_INFO_BYTES] };
        broadcast(axis, group, &mut info)?;
        ensure!(info != [0; ROOT_INFO_BYTES], "root info", "none came from rank {}", group.rank(0));
        let comm = queue.run(|| Comm::connect(queue, &info, group.size(), group.index()))?;
        let pairwise = server_size.is_some_and(|size| uneven_all_to_all_blocks(group, size));
        groups.push(Joined { axis, group, comm, pairwise });
    }
    let traffic = Traffic::default();
    Ok(Box::new(Hccl { queue: queue.clone(), topology: *topology, groups, overlap, traffic }))
}

/// Whether A2's `HcclAlltoAllV` would first gather the members' counts, and make the host wait for that. It does
/// not within one server, nor across servers that each hold the same number of members, more than one.
fn uneven_all_to_all_blocks(group: Group, server_size: usize) -> bool {
    let mut members_by_server = HashMap::<usize, usize>::new();
    for rank in group.ranks() {
        *members_by_server.entry(rank / server_size).or_default() += 1;
    }
    let on_first = members_by_server[&(group.rank(0) / server_size)];
    let pipelined = on_first > 1 && members_by_server.values().all(|&members| members == on_first);
    members_by_server.len() > 1 && !pipelined
}

/// A group that this rank is a member of.
struct Joined {
    axis: Axis,
    group: Group,
    comm: Comm,
    /// Whether uneven shares go as sends and receives. It follows from the topology, so all members agree.
    pairwise: bool,
}

impl Joined {
    fn start(&mut self, overlap: &mut Overlap, collective: &Collective<'_>) -> Result<()> {
        match collective.pattern {
            Pattern::AllGather => self.comm.all_gather(overlap, collective.send, collective.recv),
            Pattern::AllToAll => self.comm.all_to_all(overlap, collective.send, collective.recv),
            Pattern::Uneven { send, recv } => {
                let send = Shares { buffer: collective.send, ranges: send };
                let recv = Shares { buffer: collective.recv, ranges: recv };
                match self.pairwise {
                    true => self.comm.pairwise(overlap, send, recv),
                    false => self.comm.uneven(overlap, send, recv),
                }
            }
        }
    }
}

struct Hccl {
    queue: Arc<Queue>,
    topology: Topology,
    groups: Vec<Joined>,
    overlap: Overlap,
    traffic: Traffic,
}

/// Adds to a failed call's name what the collective carries.
fn in_collective(name: &str, error: Error) -> Error {
    match error {
        Error::Device { call, code, message } => {
            Error::Device { call: format!("{call} of `{name}`"), code, message }
        }
        error => error,
    }
}

impl Communicator for Hccl {
    fn max_in_flight(&self) -> usize {
        MAX_IN_FLIGHT
    }

    fn start(&mut self, collective: &Collective<'_>) -> Result<()> {
        let &Collective { name, axis, size, index, .. } = collective;
        let shared_axis = self.topology.collective_axis(axis);
        let found = self.groups.iter_mut().find(|joined| {
            joined.axis == shared_axis && joined.group.size() == size && joined.group.index() == index
        });
        let Some(joined) = found else {
            return Err(Error::collective(
                name,
                format_args!("this rank is not member {index} of {size} on axis {}", axis.name()),
            ));
        };
        let started = self.queue.run(|| joined.start(&mut self.overlap, collective));
        started.map_err(|error| in_collective(name, error))?;
        self.traffic.count(collective);
        Ok(())
    }

    fn wait(&mut self, collective: &Collective<'_>) -> Result<()> {
        let ordered = self.queue.run(|| self.overlap.wait(collective.recv));
        ordered.map_err(|error| in_collective(collective.name, error))
    }

    fn abort(&mut self, cause: &Error) {
        self.queue.abort(cause);
    }

    fn traffic(&self) -> Traffic {
        self.traffic
    }
}

impl Drop for Hccl {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.queue.abort(&Error::Internal("its thread panicked".into()));
        }
    }
}

/// The ranks of one process, a thread and an NPU each. When one fails, the waits of the others end at once.
///
/// ```no_run
/// # use ascend_sfa::backend::ascend::{Cann, Location, Options};
/// # use ascend_sfa::comm::hccl::ThreadRanks;
/// let topology = ascend_sfa::topology::Topology::new(2, 2, 4)?;
/// let ranks = ThreadRanks::new(&Cann::load(&Location::default())?, &topology, None, Options::default())?;
/// let open = |rank| ranks.open(rank); // for `Cluster::with_communicators`
/// # Ok::<(), ascend_sfa::Error>(())
/// ```
pub struct ThreadRanks {
    cann: Cann,
    topology: Topology,
    devices: Vec<u32>,
    options: Options,
    server_size: Option<usize>,
    abort: Abort,
    /// For each group, named by its axis and first rank: the members that have come, and the root info.
    meetings: Mutex<HashMap<(Axis, usize), Meeting>>,
    arrival: Condvar,
}

#[derive(Default)]
struct Meeting {
    arrived: usize,
    info: Vec<u8>,
}

impl ThreadRanks {
    /// One pipeline stage on `devices`, in rank order. By default, rank `r` runs on device `r`.
    pub fn new(cann: &Cann, topology: &Topology, devices: Option<&[u32]>, options: Options) -> Result<Self> {
        let ranks = topology.stage_size();
        let seen = cann.device_count()?;
        let devices = devices.map_or_else(|| (0..ranks as u32).collect(), <[u32]>::to_vec);
        ensure!(devices.len() == ranks, "devices", "expected one for each of {ranks} ranks, got {devices:?}");
        let distinct = devices.iter().enumerate().all(|(i, device)| !devices[..i].contains(device));
        ensure!(distinct, "devices", "HCCL needs a device for each rank, got {devices:?}");
        if let Some(absent) = devices.iter().find(|&&device| device >= seen) {
            return Err(Error::Unavailable(format!(
                "{ranks} ranks need NPU {absent}, but CANN sees only {seen}"
            )));
        }
        Ok(Self {
            cann: cann.clone(),
            topology: *topology,
            devices,
            options,
            server_size: None,
            abort: Abort::default(),
            meetings: Mutex::default(),
            arrival: Condvar::new(),
        })
    }

    /// Makes the calls that ranks on different servers would, so that `doctor` can try them on one.
    #[cfg(feature = "cli")]
    pub(crate) fn with_a_server_each(self) -> Self {
        Self { server_size: Some(1), ..self }
    }

    /// Opens one rank's NPU and joins the others. Call it once for each rank, on all their threads at once.
    pub fn join(&self, rank: usize) -> Result<(Npu, Box<dyn Communicator>)> {
        ensure!(rank < self.devices.len(), "rank", "must be below {}, got {rank}", self.devices.len());
        let peers = (self.devices.len() > 1).then(|| self.abort.clone());
        let joined = Npu::open_among(&self.cann, self.devices[rank], self.options, peers).and_then(|npu| {
            let meet = |axis, group, info: &mut [u8]| self.meet(axis, group, info);
            let communicator = connect_on_servers(&npu, &self.topology, rank, self.server_size, meet)?;
            Ok((npu, communicator))
        });
        joined.inspect_err(|cause| {
            self.abort.raise(|| Error::collective("start-up", format_args!("rank {rank} failed: {cause}")))
        })
    }

    /// As [`join`](Self::join), with the NPU's backend in its place.
    pub fn open(&self, rank: usize) -> Result<(Box<dyn Backend>, Box<dyn Communicator>)> {
        self.join(rank).map(|(npu, communicator)| (npu.backend(), communicator))
    }

    /// Waits for the whole group, because HCCL's own wait cannot be interrupted when a member has failed.
    fn meet(&self, axis: Axis, group: Group, info: &mut [u8]) -> Result<()> {
        let key = (axis, group.rank(0));
        let start = Instant::now();
        let mut meetings = self.meetings.lock().unwrap_or_else(PoisonError::into_inner);
        let meeting = meetings.entry(key).or_default();
        meeting.arrived += 1;
        ensure!(meeting.arrived <= group.size(), "rank", "has already joined");
        if group.index() == 0 {
            meeting.info = info.to_vec();
        }
        self.arrival.notify_all();
        while meetings[&key].arrived < group.size() || meetings[&key].info.is_empty() {
            self.abort.check()?;
            if start.elapsed() > self.options.timeout {
                let ranks: Vec<_> = group.ranks().collect();
                let timeout = self.options.timeout;
                return Err(Error::collective(
                    "start-up",
                    format_args!("not all of ranks {ranks:?} came within {timeout:?}"),
                ));
            }
            let woken = self.arrival.wait_timeout(meetings, Duration::from_millis(5));
            meetings = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        info.copy_from_slice(&meetings[&key].info);
        Ok(())
    }
}
