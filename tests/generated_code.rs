//! Checks that the committed protobuf code matches the `.proto` files.
//!
//! The generated code is committed so that a build needs neither protoc nor a build script.

use std::{env, fs, path::Path};

/// Generates code from `files`, and asserts that it equals the file at `committed`. If
/// `MESHPACT_REGENERATE` is set, it overwrites that file first.
fn assert_up_to_date(
    proto_dir: &str,
    files: &[&str],
    config: prost_build::Config,
    services: tonic_prost_build::Builder,
    committed: &str,
) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let out_dir = tempfile::tempdir().unwrap();
    services
        .build_transport(false)
        .emit_rerun_if_changed(false)
        .out_dir(out_dir.path())
        .compile_fds_with_config(
            protox::compile(files, [root.join(proto_dir)]).unwrap(),
            config,
        )
        .unwrap();
    let generated = fs::read_to_string(
        out_dir
            .path()
            .read_dir()
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path(),
    )
    .unwrap();

    let committed = root.join(committed);
    if env::var_os("MESHPACT_REGENERATE").is_some() {
        fs::write(&committed, &generated).unwrap();
    }
    let committed = fs::read_to_string(committed).unwrap().replace("\r\n", "\n");
    assert!(
        committed == generated,
        "run `MESHPACT_REGENERATE=1 cargo test --test generated_code`"
    );
}

#[test]
fn the_peering_code_matches_its_proto_files() {
    let mut config = prost_build::Config::new();
    let with_secrets = ["ExchangeSecretRequest", "ExchangeSecretResponse", "Open"];
    config
        .btree_map(["."])
        .bytes(["."])
        .skip_debug(with_secrets);
    assert_up_to_date(
        "proto",
        &["peerstream.proto", "resources.proto"],
        config,
        tonic_prost_build::configure().codec_path("super::super::codec::SmallBufferCodec"),
        "src/cluster/peering/protocol/wire/generated.rs",
    );
}

#[test]
fn the_etcd_code_matches_its_proto_file() {
    let mut config = prost_build::Config::new();
    config.bytes(["."]).skip_debug(["."]);
    assert_up_to_date(
        "proto",
        &["etcd.proto"],
        config,
        tonic_prost_build::configure().build_server(false),
        "src/cluster/store/etcd/generated.rs",
    );
}

#[test]
fn the_workload_apis_code_matches_its_proto_file() {
    let mut config = prost_build::Config::new();
    config.skip_debug(["."]);
    assert_up_to_date(
        "proto",
        &["workload_api.proto"],
        config,
        tonic_prost_build::configure().build_server(false),
        "src/workload_api/generated.rs",
    );
}

#[test]
fn the_grpc_examples_code_matches_its_proto_file() {
    assert_up_to_date(
        "examples/grpc",
        &["greeter.proto"],
        prost_build::Config::new(),
        tonic_prost_build::configure(),
        "examples/grpc/generated.rs",
    );
}
