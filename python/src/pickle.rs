//! Pickling and copying. An object is rebuilt by its constructor, so the copy passes the same checks.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{IntoPyObjectExt, PyTypeInfo};

/// The result of `__reduce__`: a function, and the arguments with which it rebuilds the object.
pub(crate) type Recipe<'py> = PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)>;

/// A call of the constructor of `T`, with every argument by name.
pub(crate) struct Constructor<'py> {
    class: Bound<'py, PyAny>,
    arguments: Bound<'py, PyDict>,
}

impl<'py> Constructor<'py> {
    pub fn of<T: PyTypeInfo>(py: Python<'py>) -> Self {
        Self { class: py.get_type::<T>().into_any(), arguments: PyDict::new(py) }
    }

    pub fn with(self, name: &str, value: impl IntoPyObject<'py>) -> PyResult<Self> {
        self.arguments.set_item(name, value).map(|()| self)
    }

    pub fn recipe(self) -> Recipe<'py> {
        let py = self.class.py();
        let construct = py.import("copyreg")?.getattr("__newobj_ex__")?;
        Ok((construct, (self.class, (), self.arguments).into_bound_py_any(py)?))
    }
}
