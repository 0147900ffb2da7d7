//! The macro that declares the setters and getters of a builder.

/// Declares a setter and a getter for each field of a type that wraps a `Fields`.
///
/// Each line has the form `setter, getter: shape = "Path.In.File";`, where the path locates the
/// field in the entry's HCL or JSON file. The line's doc comment documents the setter.
///
/// | Shape | The setter takes | The getter returns |
/// |---|---|---|
/// | `text` | `&str` | `Option<&str>` |
/// | `value(T)` | `T` | `T`, which is `T::default()` if the field is not set |
/// | `option(T)` | `T` or `None` | `Option<T>` |
/// | `timeout` | A `Duration` or `None`. A file has it as `"1.5s"` | `Option<Duration>` |
/// | `millis` | A `Duration` or `None`. A file has it as `1500` | `Option<Duration>` |
/// | `block(T)` | The builder `T` or `None` | `Option<T>` |
/// | `texts` | An iterator of strings | `Vec<&str>` |
/// | `values(T)` | An iterator of `T` | `Vec<T>` |
/// | `list(T, add)` | An iterator of the builder `T`. The method `add` appends one | `Vec<T>` |
macro_rules! accessors {
    ($(
        $(#[$doc:meta])*
        $set:ident, $get:ident: $shape:ident $(($($argument:tt)+))? = $path:expr;
    )+) => {$(
        accessors! {
            @$shape $($($argument)+)?; $set, $get, $path,
            [
                $(#[$doc])*
                #[doc = ""]
                #[doc = concat!("In a file, this field is `", $path, "`.")]
                #[must_use]
            ],
            [#[doc = concat!(
                "Returns what [`", stringify!($set), "`](Self::", stringify!($set), ") sets."
            )]]
        }
    )+};

    (@text; $set:ident, $get:ident, $path:expr, [$($setter:tt)+], [$($getter:tt)+]) => {
        $($setter)+
        pub fn $set(self, $set: &str) -> Self {
            Self(self.0.with_text($path, $set))
        }

        $($getter)+
        pub fn $get(&self) -> Option<&str> {
            self.0.text($path)
        }
    };

    (@value $type:ty; $set:ident, $get:ident, $path:expr, [$($setter:tt)+], [$($getter:tt)+]) => {
        $($setter)+
        pub fn $set(self, $set: $type) -> Self {
            Self(self.0.with($path, $set))
        }

        $($getter)+
        pub fn $get(&self) -> $type {
            self.0.get($path).unwrap_or_default()
        }
    };

    (@option $type:ty; $set:ident, $get:ident, $path:expr, [$($setter:tt)+], [$($getter:tt)+]) => {
        $($setter)+
        pub fn $set(self, $set: impl Into<Option<$type>>) -> Self {
            Self(self.0.with($path, $set.into()))
        }

        $($getter)+
        pub fn $get(&self) -> Option<$type> {
            self.0.get($path)
        }
    };

    (@timeout; $set:ident, $get:ident, $path:expr, [$($setter:tt)+], [$($getter:tt)+]) => {
        $($setter)+
        /// The timeout must be at least 1 ms. `None` or zero leaves it unset.
        pub fn $set(self, timeout: impl Into<Option<std::time::Duration>>) -> Self {
            Self(self.0.with_timeout($path, timeout.into()))
        }

        $($getter)+
        pub fn $get(&self) -> Option<std::time::Duration> {
            self.0.get::<$crate::model::Period>($path).map(Into::into)
        }
    };

    (@millis; $set:ident, $get:ident, $path:expr, [$($setter:tt)+], [$($getter:tt)+]) => {
        $($setter)+
        /// The timeout is rounded up to whole milliseconds. `None` or zero leaves it unset.
        pub fn $set(self, timeout: impl Into<Option<std::time::Duration>>) -> Self {
            Self(self.0.with_millis($path, timeout.into()))
        }

        $($getter)+
        pub fn $get(&self) -> Option<std::time::Duration> {
            self.0.get($path).map(std::time::Duration::from_millis)
        }
    };

    (@block $type:ident; $set:ident, $get:ident, $path:expr, [$($setter:tt)+], [$($getter:tt)+]) => {
        $($setter)+
        pub fn $set(self, $set: impl Into<Option<$type>>) -> Self {
            Self(self.0.with_block($path, $set.into().map(|block| block.0)))
        }

        $($getter)+
        pub fn $get(&self) -> Option<$type> {
            self.0.block($path).map($type)
        }
    };

    (@texts; $set:ident, $get:ident, $path:expr, [$($setter:tt)+], [$($getter:tt)+]) => {
        $($setter)+
        pub fn $set(self, $set: impl IntoIterator<Item = impl Into<String>>) -> Self {
            let texts: Vec<String> = $set.into_iter().map(Into::into).collect();
            Self(self.0.with($path, texts))
        }

        $($getter)+
        pub fn $get(&self) -> Vec<&str> {
            self.0.get($path).unwrap_or_default()
        }
    };

    (@values $type:ty; $set:ident, $get:ident, $path:expr, [$($setter:tt)+], [$($getter:tt)+]) => {
        $($setter)+
        pub fn $set(self, $set: impl IntoIterator<Item = $type>) -> Self {
            Self(self.0.with($path, Vec::from_iter($set)))
        }

        $($getter)+
        pub fn $get(&self) -> Vec<$type> {
            self.0.get($path).unwrap_or_default()
        }
    };

    (
        @list $type:ident $(, $add:ident)?;
        $set:ident, $get:ident, $path:expr, [$($setter:tt)+], [$($getter:tt)+]
    ) => {
        $(
            #[doc = concat!(
                "Appends one item to the [`", stringify!($set), "`](Self::", stringify!($set), ")."
            )]
            #[must_use]
            pub fn $add(self, $add: $type) -> Self {
                Self(self.0.push($path, $add.0))
            }
        )?

        $($setter)+
        pub fn $set(self, $set: impl IntoIterator<Item = $type>) -> Self {
            Self(self.0.with_list($path, $set.into_iter().map(|item| item.0)))
        }

        $($getter)+
        pub fn $get(&self) -> Vec<$type> {
            self.0.list($path).map($type).collect()
        }
    };
}

pub(super) use accessors;
