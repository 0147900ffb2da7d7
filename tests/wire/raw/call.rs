//! One gRPC call, framed by hand. Nothing is read until the test asks for a message, so a test can
//! block the cluster's writes by not reading.

use std::{collections::VecDeque, convert::Infallible};

use bytes::{Buf, Bytes, BytesMut};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody, combinators::BoxBody};
use hyper::body::Incoming;
use tokio::{sync::mpsc, task::AbortHandle};
use tonic::Status;

use super::*;

/// The sending half of a call.
pub struct Outgoing(mpsc::UnboundedSender<Frame<Bytes>>);

/// The scripted peer's end of a gRPC call, as either client or server.
pub struct Call {
    outgoing: Option<Outgoing>,
    incoming: Incoming,
    buffer: BytesMut,
    /// The status with which the cluster ended the call, once it has done so.
    pub status: Option<Status>,
    connection: AbortHandle,
    last_nonce: u32,
    /// Responses that arrived while the test was waiting for another kind of message.
    pub responses: VecDeque<pb::Response>,
    /// How many heartbeats have been skipped while waiting for a request or response.
    pub heartbeats: usize,
}

impl Outgoing {
    pub fn new() -> (Self, BoxBody<Bytes, Infallible>) {
        let (sender, mut frames) = mpsc::unbounded_channel();
        let frames = futures_util::stream::poll_fn(move |cx| {
            frames.poll_recv(cx).map(|frame| frame.map(Ok))
        });
        (Self(sender), StreamBody::new(frames).boxed())
    }

    pub fn send(&self, message: &[u8]) {
        self.send_length_prefix(message.len());
        _ = self.0.send(Frame::data(Bytes::copy_from_slice(message)));
    }

    /// Sends the gRPC frame header for a message of `length` bytes, without the message.
    pub fn send_length_prefix(&self, length: usize) {
        let prefix = [&[0][..], &u32::try_from(length).unwrap().to_be_bytes()].concat();
        _ = self.0.send(Frame::data(prefix.into()));
    }
}

impl Call {
    pub fn new(
        outgoing: Option<Outgoing>,
        head: &HeaderMap,
        incoming: Incoming,
        connection: AbortHandle,
    ) -> Self {
        let status = Status::from_header_map(head);
        Self {
            outgoing,
            incoming,
            buffer: BytesMut::new(),
            status,
            connection,
            last_nonce: 0,
            responses: VecDeque::new(),
            heartbeats: 0,
        }
    }

    pub fn outgoing(&self) -> &Outgoing {
        self.outgoing.as_ref().unwrap()
    }

    pub fn send(&self, payload: Payload) {
        self.outgoing().send(&encode_message(payload));
    }

    pub fn subscribe(&self, urls: &[&str]) {
        for url in urls {
            self.send(Payload::Request(subscription(url)));
        }
    }

    pub fn half_close(&mut self) {
        self.outgoing = None;
    }

    /// Ends the call with a status in the trailers, as a gRPC server does.
    pub fn finish(&mut self, code: Code, message: &str) {
        let mut trailers = HeaderMap::new();
        Status::new(code, message)
            .add_header(&mut trailers)
            .unwrap();
        let Outgoing(frames) = self.outgoing.take().unwrap();
        _ = frames.send(Frame::trailers(trailers));
    }

    /// Drops the connection without ending the call first.
    pub fn drop_connection(&self) {
        self.connection.abort();
    }

    /// Returns the next message, or else the status with which the call ended. A half-close by the
    /// cluster as dialer is reported as `Code::Ok`, and a broken connection as `Code::Cancelled`.
    pub async fn next_bytes(&mut self) -> Result<Bytes, Code> {
        loop {
            if let [_, a, b, c, d, rest @ ..] = &self.buffer[..]
                && let length = u32::from_be_bytes([*a, *b, *c, *d]) as usize
                && rest.len() >= length
            {
                self.buffer.advance(5);
                return Ok(self.buffer.split_to(length).freeze());
            }
            if let Some(status) = &self.status {
                return Err(status.code());
            }
            match with_timeout(self.incoming.frame())
                .await
                .map(|frame| frame.map(Frame::into_data))
            {
                Some(Ok(Ok(data))) => self.buffer.extend_from_slice(&data),
                Some(Ok(Err(trailers))) => {
                    self.status = Status::from_header_map(trailers.trailers_ref().unwrap())
                }
                Some(Err(_)) => return Err(Code::Cancelled),
                None => return Err(Code::Ok),
            }
        }
    }

    /// Like [`Self::next_bytes`], but decodes the message.
    pub async fn next(&mut self) -> Result<Payload, Code> {
        Ok(pb::ReplicationMessage::decode(self.next_bytes().await?)
            .unwrap()
            .payload
            .unwrap())
    }

    /// Discards messages until the call ends, and returns its status.
    pub async fn final_status(&mut self) -> Code {
        loop {
            if let Err(code) = self.next_bytes().await {
                return code;
            }
        }
    }

    /// Returns the next request, which is a subscription, an ACK or a NACK.
    pub async fn next_request(&mut self) -> pb::Request {
        loop {
            if let Some(request) = self.read_one().await {
                return request;
            }
        }
    }

    /// Returns the next response, and fails the test if a request arrives first.
    pub async fn next_response(&mut self) -> pb::Response {
        while self.responses.is_empty() {
            assert_eq!(self.read_one().await, None);
        }
        self.responses.pop_front().unwrap()
    }

    /// Skips to the next response for the resource `id`, and decodes the resource.
    pub async fn next_resource<M: prost::Message + Default>(&mut self, id: &str) -> M {
        loop {
            let response = self.next_response().await;
            if response.resource_id == id {
                return M::decode(response.resource.unwrap().value).unwrap();
            }
        }
    }

    /// Sends `response`, and waits for the cluster's reply. Returns the error of a NACK, or `None`
    /// for an ACK.
    pub async fn send_response(&mut self, response: pb::Response) -> Option<pb::Rejection> {
        let expected_reply = pb::Request {
            response_nonce: response.nonce.clone(),
            ..subscription(&response.resource_url)
        };
        self.send(Payload::Response(response));
        let mut reply = self.next_request().await;
        let error = reply.error.take();
        assert_eq!(reply, expected_reply);
        error
    }

    /// Sends a resource, and asserts that the cluster ACKs it.
    pub async fn expect_ack(&mut self, url: &str, id: &str, payload: Vec<u8>) {
        let response = self.upsert_with_next_nonce(url, id, payload);
        assert_eq!(self.send_response(response).await, None);
    }

    /// Sends a resource, and asserts that the cluster NACKs it with the code 13 (`INTERNAL`) and a
    /// message that contains `fragment`.
    pub async fn expect_nack(&mut self, url: &str, id: &str, payload: Vec<u8>, fragment: &str) {
        let response = self.upsert_with_next_nonce(url, id, payload);
        let error = self
            .send_response(response)
            .await
            .unwrap_or_else(|| panic!("no NACK with {fragment:?}"));
        assert!(
            error.message.contains(fragment),
            "{fragment:?} is not in {:?}",
            error.message
        );
        assert_eq!(error.code, 13);
    }

    /// Waits until the cluster has processed everything sent so far, which also proves that the
    /// stream is up.
    pub async fn round_trip(&mut self) {
        self.expect_ack(SERVICE_URL, "nothing", Vec::new()).await;
    }

    fn upsert_with_next_nonce(&mut self, url: &str, id: &str, payload: Vec<u8>) -> pb::Response {
        self.last_nonce += 1;
        pb::Response {
            nonce: format!("opaque {}", self.last_nonce),
            ..upsert(url, id, payload)
        }
    }

    /// Reads one message, and returns it if it is a request. Queues a response, and counts a
    /// heartbeat.
    async fn read_one(&mut self) -> Option<pb::Request> {
        match self
            .next()
            .await
            .unwrap_or_else(|code| panic!("the stream ended: {code:?}, {:?}", self.status))
        {
            Payload::Request(request) => return Some(request),
            Payload::Response(response) => self.responses.push_back(response),
            Payload::Heartbeat(_) => self.heartbeats += 1,
            other => panic!("unexpected {other:?}"),
        }
        None
    }
}
