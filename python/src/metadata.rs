//! `Metadata`: arrays over the planner's buffer, each made when it is asked for.

use ascend_sfa::plan::{self, Table};
use numpy::ndarray::ArrayViewD;
use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDyn, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::planner::Planner;

/// Where a list or table lies in the planner's buffer.
#[derive(Clone, Copy)]
struct Place {
    address: usize,
    shape: [usize; 2],
    axes: usize,
}

impl From<&[i32]> for Place {
    fn from(list: &[i32]) -> Self {
        Self { address: list.as_ptr().expose_provenance(), shape: [list.len(), 1], axes: 1 }
    }
}

impl From<Table<'_>> for Place {
    fn from(Table { data, columns, .. }: Table<'_>) -> Self {
        Self { shape: [data.len() / columns, columns], axes: 2, ..data.into() }
    }
}

impl Place {
    fn array<'py>(&self, planner: &Bound<'py, Planner>) -> Bound<'py, PyArrayDyn<i32>> {
        let first = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the range is in the planner's buffer, which never moves or shrinks. The array keeps the planner
        // alive, and the planner touches the buffer only with the GIL held. The address came from a shared borrow,
        // so the array is read-only before anyone sees it.
        unsafe {
            let view = ArrayViewD::from_shape_ptr(&self.shape[..self.axes], first);
            let array = PyArrayDyn::borrow_from_array(&view, planner.clone().into_any());
            (*array.as_array_ptr()).fields.flags &= !NPY_ARRAY_WRITEABLE;
            array
        }
    }
}

macro_rules! metadata {
    (
        scalars: $($scalar:ident: $kind:ty),+;
        arrays: $($array:ident),+;
        optional: $($optional:ident),+;
    ) => {
        /// One rank's metadata in vllm-ascend's layouts, as read-only int32 arrays that all lie in `words`.
        ///
        /// That is the planner's own buffer: its next `metadata()` overwrites it.
        #[pyclass(module = "ascend_sfa", frozen)]
        pub(crate) struct Metadata {
            planner: Py<Planner>,
            words: Place,
            $(#[pyo3(get)] $scalar: $kind,)+
            $($array: Place,)+
            $($optional: Option<Place>,)+
        }

        impl Metadata {
            pub fn new(metadata: &plan::Metadata<'_>, planner: Py<Planner>) -> Self {
                Self {
                    planner,
                    words: metadata.words.into(),
                    $($scalar: metadata.$scalar,)+
                    $($array: metadata.$array.into(),)+
                    $($optional: metadata.$optional.map(Place::from),)+
                }
            }
        }

        #[pymethods]
        impl Metadata {
            /// The part of the buffer that this step uses, for one upload. Its address never changes.
            #[getter]
            fn words<'py>(&self, py: Python<'py>) -> Bound<'py, PyArrayDyn<i32>> {
                self.words.array(self.planner.bind(py))
            }

            /// The offset in `words` and the shape of each array that is not `None`.
            fn layout<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
                let layout = PyDict::new(py);
                for (name, place) in [
                    $((pyo3::intern!(py, stringify!($array)), Some(self.$array)),)+
                    $((pyo3::intern!(py, stringify!($optional)), self.$optional),)+
                ] {
                    let Some(Place { address, shape, axes }) = place else { continue };
                    let offset = (address - self.words.address) / size_of::<i32>();
                    layout.set_item(name, (offset, PyTuple::new(py, &shape[..axes])?))?;
                }
                Ok(layout)
            }

            $(#[getter]
            fn $array<'py>(&self, py: Python<'py>) -> Bound<'py, PyArrayDyn<i32>> {
                self.$array.array(self.planner.bind(py))
            })+

            $(#[getter]
            fn $optional<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyArrayDyn<i32>>> {
                self.$optional.map(|place| place.array(self.planner.bind(py)))
            })+
        }
    };
}

metadata! {
    scalars: decode_sharded: bool, num_tokens: usize, padded_num_tokens: usize, num_decodes: usize,
        num_decode_tokens: usize, num_prefills: usize;
    arrays: runs_as_prefill, row_request, row_start_pos, query_start_loc, seq_lens, positions, block_table,
        indexer_block_table, slot_mapping, kv_write_slots, indexer_slot_mapping, indexer_write_slots;
    optional: padded_gather_idx, gathered_write_mask, hidden_restore_idx, dcp_seq_lens, kv_gather_block_ids,
        kv_gather_block_table, local_write_slots;
}
