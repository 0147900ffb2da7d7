//! The inputs of a derived watch, as one typed value.
//!
//! The function that computes a derived watch receives the values of its inputs as its argument. It
//! needs no handle on the watches themselves, so it cannot accidentally read a watch that it is not
//! subscribed to.

use std::sync::Arc;

use super::{Watch, cell::Input};

/// The inputs of a derived watch: a single watch, or a tuple or `Vec` of inputs.
pub(crate) trait Inputs: Clone + Send + 'static {
    /// The current values, in the same shape as the inputs.
    type Values;

    fn values(&self) -> Self::Values;

    /// Appends every watch in these inputs to `list`.
    fn append_to<'a>(&'a self, list: &mut Vec<&'a dyn Input>);
}

impl<T: Send + Sync + 'static> Inputs for Watch<T> {
    type Values = Arc<T>;

    fn values(&self) -> Arc<T> {
        self.get()
    }

    fn append_to<'a>(&'a self, list: &mut Vec<&'a dyn Input>) {
        list.push(self);
    }
}

impl<I: Inputs> Inputs for Vec<I> {
    type Values = Vec<I::Values>;

    fn values(&self) -> Self::Values {
        self.iter().map(I::values).collect()
    }

    fn append_to<'a>(&'a self, list: &mut Vec<&'a dyn Input>) {
        for input in self {
            input.append_to(list);
        }
    }
}

macro_rules! inputs_for_tuple {
    ($($input:ident $index:tt),+) => {
        impl<$($input: Inputs),+> Inputs for ($($input,)+) {
            type Values = ($($input::Values,)+);

            fn values(&self) -> Self::Values {
                ($(self.$index.values(),)+)
            }

            fn append_to<'a>(&'a self, list: &mut Vec<&'a dyn Input>) {
                $(self.$index.append_to(list);)+
            }
        }
    };
}

inputs_for_tuple!(A 0, B 1);
inputs_for_tuple!(A 0, B 1, C 2);
inputs_for_tuple!(A 0, B 1, C 2, D 3);
inputs_for_tuple!(A 0, B 1, C 2, D 3, E 4);
