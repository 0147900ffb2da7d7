//! The IDs of the nodes on which servers and agents run.
//!
//! Such an ID is derived from the node's datacenter and name, so that it is the same on every server and
//! after every restart. It has a fixed ending, by which the catalog keeps other nodes from taking it.

use aws_lc_rs::digest::{SHA256, digest};

use crate::model::Node;

const ENDING: &str = "-6d6573687061";

pub(crate) fn member_id(datacenter: &str, name: &str) -> String {
    let qualified_name = format!("{datacenter}/{name}").to_ascii_lowercase();
    let hash = digest(&SHA256, qualified_name.as_bytes());
    let bytes = std::array::from_fn(|index| hash.as_ref()[index]);
    let mut id = uuid::Builder::from_custom_bytes(bytes)
        .into_uuid()
        .to_string();
    id.replace_range(id.len() - ENDING.len().., ENDING);
    id
}

pub(crate) fn has_member_id(node: &Node) -> bool {
    node.id.to_ascii_lowercase().ends_with(ENDING)
}
