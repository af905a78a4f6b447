//! Communicators: one that the host program supplies as a Python object, and the in-process one.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use ascend_sfa::comm::{self, Collective, Communicator, Pattern, Traffic};
use ascend_sfa::memory::{Buffer, DType, Device, View};
use ascend_sfa::{Error, Result, topology};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PySlice;

use crate::convert::type_name;
use crate::device::note_torch_work;
use crate::error::{
    OrRaise, describe, guarded, invalid, is_out_of_memory, keep_cause, raise, require, text_of,
};
use crate::tensor::{Operand, check_outputs};
use crate::topology::Topology;

const ALIGNMENT: usize = 64;

/// One rank's end of the collectives among threads of this process. One layer can use it.
#[pyclass(module = "ascend_sfa", frozen)]
pub(crate) struct LocalCommunicator {
    #[pyo3(get)]
    topology: Py<Topology>,
    #[pyo3(get)]
    rank: usize,
    inner: Mutex<Option<Box<dyn Communicator>>>,
}

/// A communicator for each rank of a stage, for layers on the CPU that run on a thread each. `timeout` is in seconds.
#[pyfunction]
#[pyo3(signature = (topology, timeout=60.0))]
pub(crate) fn local_communicators(
    topology: &Bound<'_, Topology>,
    timeout: f64,
) -> PyResult<Vec<LocalCommunicator>> {
    require!(timeout > 0.0 && timeout <= 1e6, "timeout", "must be above 0 and at most 1e6 s, got {timeout}");
    let ranks = guarded(|| Ok(comm::local_ranks(&topology.get().0, Duration::from_secs_f64(timeout))))?;
    let wrap = |(rank, inner)| LocalCommunicator {
        topology: topology.clone().unbind(),
        rank,
        inner: Mutex::new(Some(Box::new(inner) as Box<dyn Communicator>)),
    };
    Ok(ranks.into_iter().enumerate().map(wrap).collect())
}

/// The communicator that the argument of a layer stands for.
pub(crate) fn for_layer(
    value: Option<&Bound<'_, PyAny>>,
    topology: topology::Topology,
    rank: usize,
    device: Device,
) -> PyResult<Box<dyn Communicator>> {
    const NAME: &str = "communicator";
    topology.coordinates(rank).map_err(raise)?;
    let Some(value) = value else {
        require!(topology.stage_size() == 1, NAME, "is needed for {} ranks", topology.stage_size());
        return Ok(Box::new(comm::local_ranks(&topology, Duration::from_secs(1)).swap_remove(0)));
    };
    for attribute in ["topology", "rank"] {
        require!(value.hasattr(attribute)?, NAME, "{} has no attribute `{attribute}`", type_name(value));
    }
    let its_topology = value.getattr("topology")?;
    let its_rank = value.getattr("rank")?;
    require!(
        its_topology.eq(Topology(topology))?,
        NAME,
        "was made for {}, not for {topology:?}",
        text_of(&its_topology)?
    );
    require!(its_rank.eq(rank)?, NAME, "was made for rank {}, not for rank {rank}", text_of(&its_rank)?);
    if let Ok(local) = value.cast::<LocalCommunicator>() {
        require!(device == Device::Host, NAME, "a local one cannot move the memory of {device}");
        let inner = local.get().inner.lock().unwrap_or_else(PoisonError::into_inner).take();
        return inner.ok_or_else(|| invalid(NAME, "already serves another layer"));
    }
    Ok(Box::new(Supplied {
        object: value.clone().unbind(),
        max_in_flight: max_in_flight(value)?,
        device,
        workspaces: Vec::new(),
        traffic: Traffic::default(),
        failure: None,
    }))
}

fn max_in_flight(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    let Some(count) = object.getattr_opt("max_in_flight")? else { return Ok(1) };
    let wrong = |_: &str| Error::invalid("communicator", "its `max_in_flight` must be a whole number from 1");
    count.extract().or_raise(object.py(), wrong).map(NonZeroUsize::get)
}

/// An object with the methods of `ascend_sfa.Communicator`. It takes tensors where the layer has addresses.
struct Supplied {
    object: Py<PyAny>,
    max_in_flight: usize,
    device: Device,
    workspaces: Vec<Weak<Operand>>,
    traffic: Traffic,
    /// After a failure the ranks are out of step, and a later collective could pair with a stale one.
    failure: Option<Error>,
}

impl Supplied {
    /// Runs `work`, which may have to allocate `bytes` for `name`.
    fn call<T>(
        &mut self,
        name: &str,
        bytes: usize,
        work: impl FnOnce(&Self, &Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T> {
        if let Some(earlier) = &self.failure {
            return Err(Error::collective(name, format_args!("the ranks are out of step since: {earlier}")));
        }
        Python::attach(|py| {
            let outcome = work(self, self.object.bind(py));
            note_torch_work();
            outcome.map_err(|cause| {
                let error = match describe(py, &cause) {
                    Ok(text) if is_out_of_memory(py, &cause, &text) => {
                        Error::OutOfMemory { bytes, purpose: format!("the communicator's `{name}`") }
                    }
                    Ok(text) => Error::collective(name, text),
                    Err(interrupt) => {
                        keep_cause(py, interrupt);
                        Error::collective(name, "it was interrupted")
                    }
                };
                keep_cause(py, cause);
                self.failure.insert(error).clone()
            })
        })
    }

    /// The part of a workspace tensor that `bytes` views.
    fn slice<'py>(&self, py: Python<'py>, bytes: View<'_>) -> PyResult<Bound<'py, PyAny>> {
        let len = byte_len(bytes);
        let holding = self.workspaces.iter().filter_map(Weak::upgrade).find_map(|workspace| {
            let start = if len == 0 { 0 } else { bytes.address().addr().checked_sub(workspace.address())? };
            (start + len <= workspace.shape()[0]).then_some((workspace, start as isize))
        });
        let outside = || raise(Error::Internal(format!("{bytes:?} is outside the workspace")));
        let (workspace, start) = holding.ok_or_else(outside)?;
        workspace.object(py).get_item(PySlice::new(py, start, start + len as isize, 1))
    }
}

fn byte_len(view: View<'_>) -> usize {
    view.shape().iter().product::<usize>() * view.dtype().size()
}

impl Communicator for Supplied {
    fn max_in_flight(&self) -> usize {
        self.max_in_flight
    }

    fn workspace(&mut self, bytes: usize) -> Result<Option<Buffer>> {
        let size = bytes.saturating_add(ALIGNMENT);
        let device = self.device;
        let tensor = Arc::new(self.call("workspace", size, |_, object| {
            let tensor = object.call_method1("workspace", (size, device.to_string()))?;
            let tensor = Operand::with_axes("workspace", &tensor, "bytes")?;
            let view = tensor.view().map_err(raise)?;
            let got = (view.dtype(), view.shape(), view.strides(), view.device());
            let fits = got == (DType::I8, &[size], &[1], device);
            require!(fits, "workspace", "expected dense int8[{size}] on {device}, got {view:?}");
            check_outputs([&tensor], []).map(|()| tensor)
        })?);
        self.workspaces.retain(|workspace| workspace.strong_count() > 0);
        self.workspaces.push(Arc::downgrade(&tensor));
        let start = std::ptr::with_exposed_provenance_mut(tensor.address().next_multiple_of(ALIGNMENT));
        // SAFETY: the range lies inside the tensor, which the buffer keeps alive and only collectives share.
        Ok(Some(unsafe { Buffer::from_raw(start, bytes, device, Box::new(tensor)) }))
    }

    fn start(&mut self, collective: &Collective<'_>) -> Result<()> {
        self.call(collective.name, byte_len(collective.recv), |this, object| {
            let py = object.py();
            let axis = collective.axis.name();
            let recv = this.slice(py, collective.recv)?;
            let send = this.slice(py, collective.send)?;
            let pairs = |ranges: &[Range<usize>]| ranges.iter().map(|r| (r.start, r.end)).collect::<Vec<_>>();
            let started = match collective.pattern {
                Pattern::AllGather => object.call_method1(intern!(py, "all_gather"), (axis, recv, send)),
                Pattern::AllToAll => object.call_method1(intern!(py, "all_to_all"), (axis, recv, send)),
                Pattern::Uneven { send: sent, recv: received } => object
                    .call_method1(intern!(py, "exchange"), (axis, recv, send, pairs(received), pairs(sent))),
            };
            started.map(drop)
        })?;
        self.traffic.count(collective);
        Ok(())
    }

    fn wait(&mut self, collective: &Collective<'_>) -> Result<()> {
        self.call(collective.name, byte_len(collective.recv), |_, object| {
            object.call_method0(intern!(object.py(), "wait")).map(drop)
        })
    }

    fn abort(&mut self, cause: &Error) {
        self.failure.get_or_insert_with(|| cause.clone());
        Python::attach(|py| {
            let tell = |abort: Bound<'_, PyAny>| abort.call1((cause.to_string(),)).map(drop);
            let told = self.object.bind(py).getattr_opt("abort").and_then(|abort| abort.map_or(Ok(()), tell));
            told.unwrap_or_else(|raised| keep_cause(py, raised));
        });
    }

    fn traffic(&self) -> Traffic {
        self.traffic
    }
}
