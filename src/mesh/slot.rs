//! [`Slot`] holds what a [`MeshBuilder`](super::builder::MeshBuilder) has been told about one part.

use std::sync::Arc;

use crate::runtime::error::Result;

type Wrapper<T> = Box<dyn FnOnce(Arc<T>) -> Arc<T> + Send + Sync>;

/// One part, and the functions that will wrap it when the mesh is built.
pub(super) struct Slot<T: ?Sized> {
    part: Option<Arc<T>>,
    /// Whether `part` was taken over from an existing mesh. If so, `finish` does not apply its
    /// `monitor` to the part, because that mesh has done so already.
    is_inherited: bool,
    wrappers: Vec<Wrapper<T>>,
}

impl<T: ?Sized> Slot<T> {
    pub(super) fn empty() -> Self {
        Self {
            part: None,
            is_inherited: false,
            wrappers: Vec::new(),
        }
    }

    pub(super) fn inherited(part: &Arc<T>) -> Self {
        Self {
            part: Some(part.clone()),
            is_inherited: true,
            wrappers: Vec::new(),
        }
    }

    /// Replaces the part. The wrappers stay, and apply to the new part.
    pub(super) fn set(&mut self, part: Arc<T>) {
        self.part = Some(part);
        self.is_inherited = false;
    }

    pub(super) fn wrap(&mut self, wrapper: impl FnOnce(Arc<T>) -> Arc<T> + Send + Sync + 'static) {
        self.wrappers.push(Box::new(wrapper));
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.is_inherited
    }

    pub(super) fn is_wrapped(&self) -> bool {
        !self.wrappers.is_empty()
    }

    /// Returns whether the part is an existing mesh's, and has been neither replaced nor wrapped.
    pub(super) fn is_unchanged(&self) -> bool {
        self.is_inherited && !self.is_wrapped()
    }

    /// Returns the part, or else `default`, inside its wrappers.
    ///
    /// `monitor` wraps a part so as to notice when the control plane refuses this process's ACL
    /// token (see the `refusals` module). It is applied to each layer rather than only to the
    /// outermost, so that a refusal is noticed even if a wrapper does not pass it on.
    pub(super) fn finish(
        self,
        default: impl FnOnce() -> Result<Arc<T>>,
        monitor: impl Fn(Arc<T>) -> Arc<T>,
    ) -> Result<Arc<T>> {
        let mut part = self.part.map_or_else(default, Ok)?;
        if !self.is_inherited {
            part = monitor(part);
        }
        for wrapper in self.wrappers {
            part = monitor(wrapper(part));
        }
        Ok(part)
    }
}
