//! Collectives over HCCL, between processes or between the threads of one.
//!
//! They are queued on the NPU's one stream, in order with the backend's work, so they never block the host
//! and can be captured in a graph. HCCL reserves twice `HCCL_BUFFSIZE` of device memory for each axis.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::{Collective, Communicator, Pattern, Traffic};
use crate::backend::Backend;
use crate::backend::ascend::{Cann, Npu, Options};
use crate::cann::{Abort, Comm, Queue, ROOT_INFO_BYTES};
use crate::error::{Error, Result, ensure};
use crate::topology::{Axis, Group, Topology};

/// Joins `rank` to its group on each of [`Topology::collective_axes`]. Every rank of the stage must call it.
///
/// `broadcast` carries HCCL's root info, once for each axis: on the group's first member it must send the
/// bytes to the other members, and on those it must overwrite them with what was sent. HCCL then waits for
/// all members, for at most `HCCL_CONNECT_TIMEOUT`.
pub fn connect(
    npu: &Npu,
    topology: &Topology,
    rank: usize,
    mut broadcast: impl FnMut(Axis, Group, &mut [u8]) -> Result<()>,
) -> Result<Box<dyn Communicator>> {
    topology.coordinates(rank)?;
    let queue = &npu.queue;
    let mut join = |axis| {
        let group = topology.group(axis, rank);
        let mut info =
            if group.index() == 0 { queue.run(|| Comm::root_info(queue))? } else { [0; ROOT_INFO_BYTES] };
        broadcast(axis, group, &mut info)?;
        ensure!(info != [0; ROOT_INFO_BYTES], "root info", "none came from rank {}", group.rank(0));
        queue.run(|| Comm::connect(queue, &info, group.size(), group.index())).map(|comm| (axis, group, comm))
    };
    let groups = topology.collective_axes().into_iter().map(&mut join).collect::<Result<_>>()?;
    Ok(Box::new(Hccl { queue: queue.clone(), topology: *topology, groups, traffic: Traffic::default() }))
}

struct Hccl {
    queue: Arc<Queue>,
    topology: Topology,
    groups: Vec<(Axis, Group, Comm)>,
    traffic: Traffic,
}

impl Communicator for Hccl {
    fn start(&mut self, collective: &Collective<'_>) -> Result<()> {
        let &Collective { name, axis, size, index, pattern, send, recv } = collective;
        let shared = self.topology.collective_axis(axis);
        let found = self
            .groups
            .iter_mut()
            .find(|(axis, group, _)| (*axis, group.size(), group.index()) == (shared, size, index));
        let Some((.., comm)) = found else {
            return Err(Error::collective(
                name,
                format_args!("this rank is not member {index} of {size} on axis {}", axis.name()),
            ));
        };
        let queued = self.queue.run(|| match pattern {
            Pattern::AllGather => comm.all_gather(send, recv),
            Pattern::AllToAll => comm.all_to_all(send, recv),
            Pattern::Uneven { send: sent, recv: received } => comm.uneven((send, sent), (recv, received)),
        });
        queued.map(|()| self.traffic.count(collective)).map_err(|error| match error {
            Error::Device { call, code, message } => {
                Error::Device { call: format!("{call} of `{name}`"), code, message }
            }
            error => error,
        })
    }

    /// The stream already orders later work.
    fn wait(&mut self, _collective: &Collective<'_>) -> Result<()> {
        Ok(())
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
        let (ranks, seen) = (topology.stage_size(), cann.device_count()?);
        let devices = devices.map_or_else(|| (0..ranks as u32).collect(), <[u32]>::to_vec);
        ensure!(devices.len() == ranks, "devices", "expected one for each of {ranks} ranks, got {devices:?}");
        let distinct = devices.iter().enumerate().all(|(i, device)| !devices[..i].contains(device));
        ensure!(distinct, "devices", "HCCL needs a device for each rank, got {devices:?}");
        if let Some(absent) = devices.iter().find(|&&device| device >= seen) {
            return Err(Error::Unavailable(format!(
                "{ranks} ranks need NPU {absent}, but CANN sees only {seen}"
            )));
        }
        let (abort, meetings, arrival) = Default::default();
        Ok(Self { cann: cann.clone(), topology: *topology, devices, options, abort, meetings, arrival })
    }

    /// Opens one rank's NPU and joins the others. Call it once for each rank, on all their threads at once.
    pub fn join(&self, rank: usize) -> Result<(Npu, Box<dyn Communicator>)> {
        ensure!(rank < self.devices.len(), "rank", "must be below {}, got {rank}", self.devices.len());
        let peers = (self.devices.len() > 1).then(|| self.abort.clone());
        let joined = Npu::open_among(&self.cann, self.devices[rank], self.options, peers).and_then(|npu| {
            let communicator =
                connect(&npu, &self.topology, rank, |axis, group, info| self.meet(axis, group, info))?;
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
        let (key, start) = ((axis, group.rank(0)), Instant::now());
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
                let (ranks, timeout) = (group.ranks().collect::<Vec<_>>(), self.options.timeout);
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
