//! Runs a tonic server in one cluster and calls it with a tonic client from a peer. The mesh
//! provides the connections, so tonic's own transport is not needed.

mod pb {
    include!("generated.rs");
}

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use meshpact::{
    Caller, Cluster, Consumer, Source, Target,
    model::{Protocol, policy::ServiceDefaults},
};
use tonic::{Request, Response, Status, Streaming};

use self::pb::{
    Greeting,
    greeter_client::GreeterClient,
    greeter_server::{Greeter, GreeterServer},
};

struct GreeterService;

#[tonic::async_trait]
impl Greeter for GreeterService {
    type ChatStream = BoxStream<'static, Result<Greeting, Status>>;

    async fn greet(&self, request: Request<Greeting>) -> Result<Response<Greeting>, Status> {
        let caller = request
            .extensions()
            .get::<Caller>()
            .ok_or_else(|| Status::unauthenticated("the caller is unknown"))?;
        Ok(Response::new(Greeting {
            text: format!("{} to you too, {caller}", request.get_ref().text),
        }))
    }

    async fn chat(
        &self,
        request: Request<Streaming<Greeting>>,
    ) -> Result<Response<Self::ChatStream>, Status> {
        Ok(Response::new(
            request
                .into_inner()
                .map_ok(|greeting| Greeting {
                    text: greeting.text.to_uppercase(),
                })
                .boxed(),
        ))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let east = Cluster::builder("east")
        .gateway("127.0.0.1:0")
        .start()
        .await?;
    let west = Cluster::builder("west").start().await?;
    west.peerings()
        .establish("east", &east.peerings().generate_token("west").await?)
        .await?;
    east.config()
        .write(ServiceDefaults::new("greeter").protocol(Protocol::Grpc))
        .await?;
    east.exports()
        .add("greeter", Consumer::peer("west"))
        .await?;
    east.intentions()
        .allow(Source::peer("west", "web"), "greeter")
        .await?;

    // The server: a tonic service is served like any other tower service.
    let listener = east
        .workload("greeter")
        .await?
        .listen("127.0.0.1:0")
        .await?;
    tokio::spawn(listener.serve_http(GreeterServer::new(GreeterService)));

    // The client: the mesh's channel takes the place of tonic's.
    let channel = west
        .workload("web")
        .await?
        .http_client()
        .channel(Target::peer("east", "greeter"));
    let mut client = GreeterClient::new(channel);

    let greeting = |text: &str| Greeting { text: text.into() };
    println!(
        "{}",
        client.greet(greeting("hello")).await?.into_inner().text
    );
    let mut replies = client
        .chat(futures_util::stream::iter(["one", "two"].map(greeting)))
        .await?
        .into_inner();
    while let Some(reply) = replies.message().await? {
        println!("{}", reply.text);
    }

    // A gRPC client sees a denied request as the status `PermissionDenied`.
    east.intentions()
        .deny(Source::peer("west", "web"), "greeter")
        .await?;
    println!(
        "after a deny: {:?}",
        client
            .greet(greeting("hello"))
            .await
            .map(drop)
            .map_err(|status| status.code())
    );
    Ok(())
}
