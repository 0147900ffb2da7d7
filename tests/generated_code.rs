//! The protobuf code is committed, so that building needs no protoc and no build script.

use std::{env, fs, path::Path};

#[test]
fn generated_code_matches_the_proto_files() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let out = tempfile::tempdir().unwrap();
    let descriptors = protox::compile(["peerstream.proto", "resources.proto"], [root.join("proto")]).unwrap();
    let mut config = prost_build::Config::new();
    let with_secrets = ["ExchangeSecretRequest", "ExchangeSecretResponse", "Open"];
    config.btree_map(["."]).bytes(["."]).skip_debug(with_secrets);
    tonic_prost_build::configure()
        .build_transport(false)
        .emit_rerun_if_changed(false)
        .out_dir(out.path())
        .compile_fds_with_config(descriptors, config)
        .unwrap();
    let fresh = fs::read_to_string(out.path().join("hashicorp.consul.internal.peerstream.rs")).unwrap();

    let committed = root.join("src/peering/wire/generated.rs");
    if env::var_os("MESHPACT_REGENERATE").is_some() {
        fs::write(&committed, &fresh).unwrap();
    }
    let committed = fs::read_to_string(committed).unwrap().replace("\r\n", "\n");
    assert!(committed == fresh, "run `MESHPACT_REGENERATE=1 cargo test --test generated_code`");
}
