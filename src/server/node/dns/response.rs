//! Decodes a DNS query, looks up its records, and encodes a response that fits the transport.
//!
//! A *group* holds the records that one instance adds to a response. If the response is too large,
//! each group is kept or dropped as a whole.

use std::sync::Arc;

use hickory_proto::{
    op::{Edns, Message, MessageType, Metadata, OpCode, ResponseCode},
    rr::{DNSClass, RecordType},
};

use super::{
    name::LookupError,
    records::{DnsLookup, RecordGroup, start_of_authority},
    source::DnsSource,
};
use crate::{
    model::{Health, Node},
    runtime::log,
    server::node::metrics::ResponseCounts,
};

/// The size of a DNS message's fixed header.
const HEADER_BYTES: usize = 12;
/// The bit in the header's third byte that marks a message as a response (QR).
const RESPONSE_FLAG: u8 = 0x80;
/// The bit in the header's third byte that marks a message as truncated (TC).
const TRUNCATED_FLAG: u8 = 0x02;
/// The size limit for a UDP response to a client without EDNS.
const PLAIN_UDP_BYTES: u16 = 512;
/// How many answers a client without EDNS gets over UDP. Old resolvers cannot handle a truncated
/// response, so they get only a few answers, which are sure to fit.
const PLAIN_UDP_ANSWERS: usize = 3;
/// The size limit for a UDP response to a client with EDNS, and for a query on either transport.
pub(super) const MAX_UDP_BYTES: u16 = 4096;

/// Responds to DNS queries, independently of the transport.
pub(crate) struct Responder {
    pub(crate) source: Arc<dyn DnsSource>,
    /// This node, which the domain's NS record points at.
    pub(crate) own_node: Arc<Node>,
    /// For how many seconds a resolver may cache the records of nodes and services.
    pub(crate) ttl: u32,
    /// The worst health with which an instance is still listed.
    pub(crate) worst_health: Health,
    pub(crate) counts: Arc<ResponseCounts>,
}

impl Responder {
    /// Returns the encoded response to the query in `bytes`. Returns `None` if the message is not a
    /// query, because responding to a response could start an endless exchange.
    pub(crate) async fn respond(&self, bytes: &[u8], over_udp: bool) -> Option<Vec<u8>> {
        let header = bytes
            .first_chunk::<HEADER_BYTES>()
            .filter(|header| header[2] & RESPONSE_FLAG == 0)?;
        let query = match Message::from_vec(bytes) {
            Ok(query)
                if query.metadata.message_type == MessageType::Query
                    && query.queries.len() == 1 =>
            {
                query
            }
            _ => {
                return Message::error_msg(
                    u16::from_be_bytes([header[0], header[1]]),
                    OpCode::Query,
                    ResponseCode::FormErr,
                )
                .to_vec()
                .ok();
            }
        };
        let mut response = Message::response(query.metadata.id, query.metadata.op_code);
        response.metadata = Metadata::response_from_request(&query.metadata);
        response.queries.clone_from(&query.queries);
        if query.edns.is_some() {
            response
                .edns
                .insert(Edns::new())
                .set_max_payload(MAX_UDP_BYTES);
        }
        let max_bytes = if over_udp {
            query.max_payload().clamp(PLAIN_UDP_BYTES, MAX_UDP_BYTES)
        } else {
            u16::MAX
        };
        // No record is shorter than a message header, so dividing by `HEADER_BYTES` gives an upper
        // bound on the number of groups that fit.
        let max_groups = if max_bytes == PLAIN_UDP_BYTES {
            PLAIN_UDP_ANSWERS
        } else {
            usize::from(max_bytes) / HEADER_BYTES
        };
        let (code, mut groups) = self.look_up(&query, max_groups).await.map_or_else(
            |code| (code, Vec::new()),
            |groups| (ResponseCode::NoError, groups),
        );
        for group in &mut groups {
            for record in group.answers.iter_mut().chain(&mut group.additionals) {
                // The SOA record keeps its TTL of 0, which stops negative responses from being cached.
                if record.record_type() != RecordType::SOA {
                    record.ttl = self.ttl;
                }
            }
        }
        self.counts.count_dns_response(code);
        response.metadata.response_code = code;
        response.metadata.authoritative =
            matches!(code, ResponseCode::NoError | ResponseCode::NXDomain);
        if response.metadata.authoritative && groups.is_empty() {
            response.authorities.extend(start_of_authority());
        }
        encode_to_fit(response, &groups, max_bytes.into())
    }

    /// Returns the records for the query's question, or the response code for a failure.
    async fn look_up(
        &self,
        query: &Message,
        max_groups: usize,
    ) -> Result<Vec<RecordGroup>, ResponseCode> {
        let question = query.queries.first().ok_or(ResponseCode::FormErr)?;
        if query.version() != 0 {
            return Err(ResponseCode::BADVERS);
        }
        if query.metadata.op_code != OpCode::Query
            || matches!(question.query_type, RecordType::AXFR | RecordType::IXFR)
        {
            return Err(ResponseCode::NotImp);
        }
        if !matches!(question.query_class, DNSClass::IN | DNSClass::ANY) {
            return Err(ResponseCode::Refused);
        }
        let authorizer = self.source.dns_authorizer().await.map_err(|error| {
            log::limited!(warn, %error, "cannot answer DNS queries with this node's DNS token");
            ResponseCode::ServFail
        })?;
        let lookup = DnsLookup {
            source: &*self.source,
            own_node: &self.own_node,
            authorizer,
            worst_health: self.worst_health,
            max_groups,
        };
        // The last argument, 0, is the number of CNAMEs that have been followed so far.
        lookup
            .groups(&question.name, question.query_type, 0)
            .await
            .map_err(|reason| match reason {
                LookupError::NoSuchName => ResponseCode::NXDomain,
                LookupError::OutsideDomain => ResponseCode::Refused,
                LookupError::OtherDatacenter | LookupError::CatalogUnavailable => {
                    ResponseCode::ServFail
                }
            })
    }
}

/// Encodes `response` with as many of `groups` as fit in `max_bytes`. The response is marked as
/// truncated only if no group fits.
fn encode_to_fit(
    mut response: Message,
    groups: &[RecordGroup],
    max_bytes: usize,
) -> Option<Vec<u8>> {
    let encode = |count: usize| {
        let mut response = response.clone();
        response.answers.extend(
            groups[..count]
                .iter()
                .flat_map(|group| group.answers.iter().cloned()),
        );
        response.additionals.extend(
            groups[..count]
                .iter()
                .flat_map(|group| group.additionals.iter().cloned()),
        );
        // The encoder truncates a message above 64 KiB by itself, so check its flag too.
        response.to_vec().ok().filter(|bytes| {
            bytes.len() <= max_bytes
                && bytes
                    .get(2)
                    .is_some_and(|flags| flags & TRUNCATED_FLAG == 0)
        })
    };
    if let Some(complete) = encode(groups.len()) {
        return Some(complete);
    }
    // Binary search for the largest number of groups that fits.
    match Vec::from_iter(1..groups.len()).partition_point(|count| encode(*count).is_some()) {
        0 => {
            response.metadata.truncation = true;
            response.authorities.clear();
            response.to_vec().ok()
        }
        count => encode(count),
    }
}
