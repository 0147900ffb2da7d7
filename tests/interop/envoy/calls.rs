//! tcp, http and grpc, with Envoy at each place on the way.

use http::Version;
use meshpact::model::Protocol;

use super::{
    application::Visit,
    client::{Client, Outcome},
    consul::ControlPlane,
    scene::{ALLOWED, DENIED, Gateway, Member, Scene},
};

#[derive(Clone, Copy)]
struct Way {
    caller: Member,
    gateway: Gateway,
    service: Member,
}

macro_rules! ways {
    ($($name:ident: $caller:ident, $gateway:ident, $service:ident;)+) => {$(
        mod $name {
            use super::*;

            const WAY: Way =
                Way { caller: Member::$caller, gateway: Gateway::$gateway, service: Member::$service };

            ways!(@tests tcp, http, grpc);
        }
    )+};
    (@tests $($protocol:ident),+) => {$(
        #[tokio::test]
        #[ignore = "needs Envoy and grpcurl; run scripts/interop"]
        async fn $protocol() {
            WAY.$protocol().await;
        }
    )+};
}

ways! {
    our_workload_calls_an_envoy_mesh: Embedded, Envoy, EnvoySidecar;
    our_sidecar_calls_an_envoy_mesh: OurSidecar, Envoy, EnvoySidecar;
    envoy_calls_our_workload: EnvoySidecar, Ours, Embedded;
    envoy_calls_our_sidecar: EnvoySidecar, Ours, OurSidecar;
    envoy_is_the_gateway_to_our_workload: Embedded, Envoy, Embedded;
    envoy_is_the_gateway_to_our_sidecar: OurSidecar, Envoy, OurSidecar;
    ours_is_the_gateway_to_an_envoy_sidecar: Embedded, Ours, EnvoySidecar;
    our_sidecar_calls_our_sidecar: OurSidecar, Ours, OurSidecar;
}

impl Way {
    async fn tcp(self) {
        let (scene, allowed, denied) = self.set_up(Protocol::Tcp).await;
        assert_eq!(allowed.tcp().await, Outcome::Served);
        let visit = scene.application.only_visit();
        assert_eq!(
            visit.caller.as_deref(),
            (self.service == Member::Embedded).then_some("web@west")
        );
        assert_eq!(
            (visit.client_cert_header, visit.versions_at_envoys),
            (None, vec![]),
            "a hop has read it"
        );

        assert_eq!(denied.tcp().await, Outcome::Closed);
        assert!(scene.application.visits().is_empty());
    }

    async fn http(self) {
        let (scene, allowed, denied) = self.set_up(Protocol::Http).await;
        // The second goes over the connections that the first has left open.
        for path in ["/", "/orders?page=2"] {
            assert_eq!(allowed.http(path).await, Outcome::Served);
            let visit = scene.application.only_visit();
            self.assert_caller_is_known(&scene, &visit).await;
            assert_eq!(visit.versions_at_envoys, vec!["HTTP/1.1"; self.envoys()]);
        }

        for path in ["/admin", "/orders/../admin", "/%61dmin/users"] {
            assert_eq!(allowed.http(path).await, Outcome::Denied, "{path}");
        }
        assert_eq!(denied.http("/").await, Outcome::Denied);
        assert!(scene.application.visits().is_empty());
    }

    async fn grpc(self) {
        let (scene, allowed, denied) = self.set_up(Protocol::Grpc).await;
        for (method, notes) in [
            ("One", &["only"][..]),
            ("Each", &["first", "second", "third"]),
        ] {
            assert_eq!(allowed.grpc(method, notes).await, Outcome::Served);
            let visit = scene.application.only_visit();
            self.assert_caller_is_known(&scene, &visit).await;
            assert_eq!(visit.version, Version::HTTP_2);
            assert_eq!(visit.versions_at_envoys, vec!["HTTP/2"; self.envoys()]);
        }

        assert_eq!(allowed.grpc("Admin", &["only"]).await, Outcome::Denied);
        assert_eq!(denied.grpc("One", &["only"]).await, Outcome::Denied);
        assert!(scene.application.visits().is_empty());
    }

    async fn set_up(self, protocol: Protocol) -> (Scene, Client, Client) {
        let scene = Scene::new(protocol, self.gateway, self.service).await;
        let (allowed, denied) = tokio::join!(
            scene.client(ALLOWED, self.caller),
            scene.client(DENIED, self.caller)
        );
        (scene, allowed, denied)
    }

    fn envoys(self) -> usize {
        let sidecars = [self.caller, self.service]
            .into_iter()
            .filter(|it| *it == Member::EnvoySidecar);
        sidecars.count() + usize::from(self.gateway == Gateway::Envoy)
    }

    /// The application is told of the caller, and not of the gateway that its connection came from.
    async fn assert_caller_is_known(self, scene: &Scene, visit: &Visit) {
        if self.service == Member::Embedded {
            assert_eq!(
                (visit.caller.as_deref(), &visit.client_cert_header),
                (Some("web@west"), &None)
            );
        } else {
            let first = visit
                .client_cert_header
                .as_ref()
                .unwrap()
                .split(',')
                .next()
                .unwrap();
            let id = ControlPlane::of(&scene.west).await.service_id(ALLOWED);
            assert!(first.ends_with(&format!(";URI={id}")), "{first}");
        }
    }
}
