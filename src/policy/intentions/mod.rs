//! Decides which callers may reach a service, and with which HTTP requests.
//!
//! `policy` compiles a destination's intentions, and returns the outcome for a caller as a
//! `decision`. An HTTP request goes through three more modules:
//!
//! - `normalize` rewrites the request into the form that the application will receive.
//! - `readings` lists the ways in which application servers could interpret that request.
//! - `permission` matches each reading against the intention's L7 permissions.
//!
//! `path` holds the URL path transformations that those three share. `cases` runs the intention
//! tests that users write in files.

pub(crate) mod cases;
pub(crate) mod decision;
pub(crate) mod normalize;
mod path;
mod permission;
pub(crate) mod policy;
mod readings;
