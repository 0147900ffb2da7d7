//! The labels and annotations with which users steer the mesh.

/// The label that puts a pod in the mesh. Its value is [`SIDECAR`] or [`EMBEDDED`].
pub(crate) const INJECT: &str = "meshpact/inject";
pub(crate) const SIDECAR: &str = "sidecar";
pub(crate) const EMBEDDED: &str = "embedded";

/// The annotation with the name or the number of a port. On a pod, it is the port to which the sidecar passes
/// calls. On a Service, it is the port at which endpoints outside the mesh are listed.
pub(crate) const PORT: &str = "meshpact/port";
/// The annotation of a pod with the port on which it accepts mTLS.
pub(crate) const MESH_PORT: &str = "meshpact/mesh-port";
pub(crate) const DEFAULT_MESH_PORT: u16 = 20000;
/// The annotation that keeps a Service out of the catalog if it is `"false"`.
pub(crate) const SYNC: &str = "meshpact/sync";
