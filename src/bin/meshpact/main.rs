//! The `meshpact` program: arguments in, text out. The work is the library's.

mod access;
mod acl;
mod args;
mod ca;
mod client;
mod config;
mod demo;
mod grants;
mod kv;
mod limits;
mod logging;
mod output;
mod peering;
mod processes;
mod services;
mod snapshot;

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::CommandFactory;
use meshpact::{Error, ErrorKind, Files, Result};

use self::args::{Cli, Command};

/// A proxied request makes dozens of small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let Cli { command, client } = Cli::read();
    let (level, threads, access_log) = match &command {
        Command::Server(_) | Command::Agent(_) => ("info", None, None),
        Command::Gateway(gateway) => ("info", None, gateway.proxy.access_log.clone()),
        Command::Sidecar(sidecar) => (
            "info",
            sidecar.threads.map(Into::into),
            sidecar.proxy.access_log.clone(),
        ),
        _ => ("warn", Some(1), None),
    };
    let outcome = logging::start(level, access_log.as_deref()).and_then(|_flushes_last| {
        let runtime = runtime(threads)?;
        let outcome = runtime.block_on(run(command, &client));
        runtime.shutdown_timeout(std::time::Duration::from_secs(2));
        outcome
    });
    outcome.map_or_else(|error| output::fail(&error), |()| ExitCode::SUCCESS)
}

async fn run(command: Command, client: &client::Client) -> Result<()> {
    match command {
        Command::Server(server) => processes::server(*server, client).await,
        Command::Agent(agent) => processes::agent(*agent, client).await,
        Command::Sidecar(sidecar) => processes::sidecar(sidecar, client).await,
        Command::Gateway(gateway) => processes::gateway(gateway, client).await,
        Command::Peering(command) => peering::run(command, client).await,
        Command::Config(command) => config::run(command, client).await,
        Command::Services(command) => services::run(command, client).await,
        Command::Kv(command) => kv::run(command, client).await,
        Command::Acl(command) => acl::run(command, client).await,
        Command::Snapshot(command) => snapshot::run(command, client).await,
        Command::Ca(command) => ca::run(command, client).await,
        Command::Intention(command) => access::intention(command, client).await,
        Command::Exports(command) => access::exports(command, client).await,
        Command::Why(question) => access::why(question, client).await,
        Command::Demo { once } => demo::run(once, client).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "meshpact", &mut script);
            output::line(String::from_utf8_lossy(&script))
        }
    }
}

fn runtime(threads: Option<usize>) -> Result<tokio::runtime::Runtime> {
    let mut builder = match threads {
        Some(1) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    threads.map(|threads| builder.worker_threads(threads));
    builder
        .enable_all()
        .build()
        .map_err(|cause| Error::new(ErrorKind::Internal, format_args!("cannot start: {cause}")))
}

/// Files and directories, and for `-` standard input.
fn read_files(paths: &[PathBuf]) -> Result<Files> {
    let mut files = Files::default();
    for path in paths {
        if path.as_os_str() == "-" {
            files.read("standard input", io::stdin())
        } else {
            files.add(path)
        }?;
    }
    Ok(files)
}

/// A whole file, or for `-` standard input. One of over `limit` bytes is refused.
fn read_bytes(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let failure = |kind, cause: &dyn std::fmt::Display| {
        Error::new(kind, format_args!("{}: {cause}", path.display()))
    };
    let input: io::Result<Box<dyn Read>> = if path.as_os_str() == "-" {
        Ok(Box::new(io::stdin()))
    } else {
        File::open(path).map(|file| Box::new(file) as _)
    };
    let mut bytes = Vec::new();
    let read = input.and_then(|input| input.take(limit as u64 + 1).read_to_end(&mut bytes));
    match read.map_err(|cause| failure(ErrorKind::Invalid, &cause))? {
        length if length > limit => Err(failure(
            ErrorKind::TooLarge,
            &format_args!("is over {} KiB", limit >> 10),
        )),
        _ => Ok(bytes),
    }
}

/// [`read_bytes`] of UTF-8, or of UTF-16 with its mark, as Windows' shells write it.
fn read_text(path: &Path, limit: usize) -> Result<String> {
    let bytes = read_bytes(path, limit)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(Error::new(
            ErrorKind::Invalid,
            format_args!("{}: is not UTF-8 text; save it as UTF-8", path.display()),
        ));
    }
    Ok(text.into_owned())
}
