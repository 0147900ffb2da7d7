//! The `meshpact-kubernetes` program.

fn main() -> std::process::ExitCode {
    meshpact_kubernetes::program::main()
}
