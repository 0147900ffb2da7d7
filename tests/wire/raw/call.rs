//! One gRPC call, framed by hand. Nothing is read until a test asks, so not asking blocks the cluster's writes.

use std::{collections::VecDeque, convert::Infallible};

use bytes::{Buf, Bytes, BytesMut};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody, combinators::BoxBody};
use hyper::body::Incoming;
use tokio::{sync::mpsc, task::AbortHandle};
use tonic::Status;

use super::*;

/// The sending half.
pub struct Outgoing(mpsc::UnboundedSender<Frame<Bytes>>);

pub struct Call {
    outgoing: Option<Outgoing>,
    incoming: Incoming,
    buffer: BytesMut,
    pub status: Option<Status>,
    connection: AbortHandle,
    last_nonce: u32,
    /// What arrived while something else was awaited.
    pub responses: VecDeque<pb::Response>,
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

    /// Sends only the prefix that gives a message's length.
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

    /// Ends the call as its server.
    pub fn finish(&mut self, code: Code, message: &str) {
        let mut trailers = HeaderMap::new();
        Status::new(code, message)
            .add_header(&mut trailers)
            .unwrap();
        let Outgoing(frames) = self.outgoing.take().unwrap();
        _ = frames.send(Frame::trailers(trailers));
    }

    /// Drops the connection without a word.
    pub fn drop_connection(&self) {
        self.connection.abort();
    }

    /// The next message, or how the call ended: `Ok` for a dialer's half-close, `Cancelled` for a break.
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
            match soon(self.incoming.frame())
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

    pub async fn next(&mut self) -> Result<Payload, Code> {
        Ok(pb::ReplicationMessage::decode(self.next_bytes().await?)
            .unwrap()
            .payload
            .unwrap())
    }

    /// Reads to the end.
    pub async fn final_status(&mut self) -> Code {
        loop {
            if let Err(code) = self.next_bytes().await {
                return code;
            }
        }
    }

    pub async fn next_request(&mut self) -> pb::Request {
        loop {
            if let Some(request) = self.read_one().await {
                return request;
            }
        }
    }

    pub async fn next_response(&mut self) -> pb::Response {
        while self.responses.is_empty() {
            assert_eq!(self.read_one().await, None);
        }
        self.responses.pop_front().unwrap()
    }

    /// Skips to the next response for `id`, and decodes it.
    pub async fn next_resource<M: prost::Message + Default>(&mut self, id: &str) -> M {
        loop {
            let response = self.next_response().await;
            if response.resource_id == id {
                return M::decode(response.resource.unwrap().value).unwrap();
            }
        }
    }

    /// Sends a response, and returns the error in its reply.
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

    pub async fn expect_ack(&mut self, url: &str, id: &str, payload: Vec<u8>) {
        let response = self.upsert_with_next_nonce(url, id, payload);
        assert_eq!(self.send_response(response).await, None);
    }

    /// Expects a NACK whose message has `words` in it.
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

    /// Returns once the cluster has dealt with all that was sent before. Proves that the stream is up.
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
