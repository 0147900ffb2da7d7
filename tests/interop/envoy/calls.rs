//! Tests TCP, HTTP and gRPC traffic with Envoy in each position on the path: the caller's sidecar,
//! the gateway and the service's sidecar.

use http::Version;
use meshpact::model::Protocol;

use super::{
    application::ReceivedRequest,
    client::{Client, Outcome},
    consul::ControlPlane,
    fixture::{ALLOWED, Attachment, DENIED, Fixture, Gateway},
};

/// Which implementation fills each position on the path.
#[derive(Clone, Copy)]
struct Topology {
    caller: Attachment,
    gateway: Gateway,
    service: Attachment,
}

/// Generates a module for each topology, with one test per protocol.
macro_rules! topologies {
    ($($name:ident: $caller:ident, $gateway:ident, $service:ident;)+) => {$(
        mod $name {
            use super::*;

            const TOPOLOGY: Topology = Topology {
                caller: Attachment::$caller,
                gateway: Gateway::$gateway,
                service: Attachment::$service,
            };

            topologies!(@tests tcp, http, grpc);
        }
    )+};
    (@tests $($protocol:ident),+) => {$(
        #[tokio::test]
        #[ignore = "needs Envoy and grpcurl; run scripts/interop"]
        async fn $protocol() {
            TOPOLOGY.$protocol().await;
        }
    )+};
}

topologies! {
    our_workload_calls_an_envoy_mesh: Embedded, Envoy, EnvoySidecar;
    our_sidecar_calls_an_envoy_mesh: OurSidecar, Envoy, EnvoySidecar;
    envoy_calls_our_workload: EnvoySidecar, Ours, Embedded;
    envoy_calls_our_sidecar: EnvoySidecar, Ours, OurSidecar;
    envoy_is_the_gateway_to_our_workload: Embedded, Envoy, Embedded;
    envoy_is_the_gateway_to_our_sidecar: OurSidecar, Envoy, OurSidecar;
    our_gateway_fronts_an_envoy_sidecar: Embedded, Ours, EnvoySidecar;
    our_sidecar_calls_our_sidecar: OurSidecar, Ours, OurSidecar;
}

impl Topology {
    async fn tcp(self) {
        let (fixture, allowed, denied) = self.set_up(Protocol::Tcp).await;
        assert_eq!(allowed.tcp().await, Outcome::Served);
        let received = fixture.application.take_only_request();
        assert_eq!(
            received.caller.as_deref(),
            (self.service == Attachment::Embedded).then_some("web@west")
        );
        assert_eq!(
            (received.client_cert_header, received.versions_at_envoys),
            (None, vec![]),
            "a proxy parsed the TCP stream as HTTP"
        );

        assert_eq!(denied.tcp().await, Outcome::Closed);
        assert!(fixture.application.take_requests().is_empty());
    }

    async fn http(self) {
        let (fixture, allowed, denied) = self.set_up(Protocol::Http).await;
        // The second request reuses the connections that the first one opened.
        for path in ["/", "/orders?page=2"] {
            assert_eq!(allowed.http(path).await, Outcome::Served);
            let received = fixture.application.take_only_request();
            self.assert_caller_is_known(&fixture, &received).await;
            assert_eq!(
                received.versions_at_envoys,
                vec!["HTTP/1.1"; self.envoy_count()]
            );
        }

        for path in ["/admin", "/orders/../admin", "/%61dmin/users"] {
            assert_eq!(allowed.http(path).await, Outcome::Denied, "{path}");
        }
        assert_eq!(denied.http("/").await, Outcome::Denied);
        assert!(fixture.application.take_requests().is_empty());
    }

    async fn grpc(self) {
        let (fixture, allowed, denied) = self.set_up(Protocol::Grpc).await;
        for (method, notes) in [
            ("One", &["only"][..]),
            ("Each", &["first", "second", "third"]),
        ] {
            assert_eq!(allowed.grpc(method, notes).await, Outcome::Served);
            let received = fixture.application.take_only_request();
            self.assert_caller_is_known(&fixture, &received).await;
            assert_eq!(received.version, Version::HTTP_2);
            assert_eq!(
                received.versions_at_envoys,
                vec!["HTTP/2"; self.envoy_count()]
            );
        }

        assert_eq!(allowed.grpc("Admin", &["only"]).await, Outcome::Denied);
        assert_eq!(denied.grpc("One", &["only"]).await, Outcome::Denied);
        assert!(fixture.application.take_requests().is_empty());
    }

    async fn set_up(self, protocol: Protocol) -> (Fixture, Client, Client) {
        let fixture = Fixture::new(protocol, self.gateway, self.service).await;
        let (allowed, denied) = tokio::join!(
            fixture.client(ALLOWED, self.caller),
            fixture.client(DENIED, self.caller)
        );
        (fixture, allowed, denied)
    }

    fn envoy_count(self) -> usize {
        let sidecars = [self.caller, self.service]
            .into_iter()
            .filter(|attachment| *attachment == Attachment::EnvoySidecar);
        sidecars.count() + usize::from(self.gateway == Gateway::Envoy)
    }

    /// Asserts that the application learned the original caller's identity, and not that of the
    /// gateway that the connection came from.
    async fn assert_caller_is_known(self, fixture: &Fixture, received: &ReceivedRequest) {
        if self.service == Attachment::Embedded {
            assert_eq!(
                (received.caller.as_deref(), &received.client_cert_header),
                (Some("web@west"), &None)
            );
        } else {
            let first = received
                .client_cert_header
                .as_ref()
                .unwrap()
                .split(',')
                .next()
                .unwrap();
            let id = ControlPlane::new(&fixture.west).await.service_id(ALLOWED);
            assert!(first.ends_with(&format!(";URI={id}")), "{first}");
        }
    }
}
