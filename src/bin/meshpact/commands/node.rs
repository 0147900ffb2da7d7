//! The commands that look after the cluster's nodes: `members`, `force-leave`, `reload`, `leave` and
//! `maint`.

use clap::{Args, Subcommand};
use meshpact::{Maintenance, Member, OperatorHandle, Result};

use crate::{
    client::ClientFlags,
    output::{self, Format},
};

#[derive(Subcommand)]
pub enum Command {
    /// List the servers and agents, and whether each is alive
    Members(Format),
    /// Remove a server or agent that is no longer running, together with its services
    ForceLeave { node: String },
    /// Make a server or agent read its --config files again. A broken file changes nothing
    Reload,
    /// Take an agent and its services out of the cluster, and stop the agent
    Leave,
    /// Put a node or one of its services in maintenance mode, in which it gets no calls
    #[command(subcommand)]
    Maint(MaintCommand),
}

#[derive(Subcommand)]
pub enum MaintCommand {
    /// Start maintenance
    Enable {
        #[command(flatten)]
        subject: Subject,
        /// The reason, which is shown with the failing check
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// End maintenance
    Disable(Subject),
    /// List what is in maintenance mode on the node
    List(Format),
}

#[derive(Args)]
pub struct Subject {
    /// The ID of the service [default: the whole node]
    #[arg(long, value_name = "ID")]
    service: Option<String>,
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    let operator = client.connect().await?.operator();
    match command {
        Command::Members(format) => list_members(operator.members().await?, format),
        Command::ForceLeave { node } => {
            operator.force_leave(&node).await?;
            output::line(format_args!("removed {node}"))
        }
        Command::Reload => {
            operator.reload().await?;
            output::line("reloaded")
        }
        Command::Leave => {
            operator.leave().await?;
            output::line("left the cluster")
        }
        Command::Maint(command) => run_maint_command(&operator, command).await,
    }
}

fn list_members(members: Vec<Member>, format: Format) -> Result<()> {
    if format.json {
        return output::json(&members);
    }
    let row = |member: Member| {
        let role = if member.is_server { "server" } else { "agent" };
        let status = if member.is_alive { "alive" } else { "failed" };
        [
            member.name,
            member.address,
            role.into(),
            status.into(),
            member.version,
        ]
    };
    output::listing(
        ["NODE", "ADDRESS", "ROLE", "STATUS", "VERSION"],
        members.into_iter().map(row).collect(),
        "This token may read no node.",
    )
}

async fn run_maint_command(operator: &OperatorHandle, command: MaintCommand) -> Result<()> {
    match command {
        MaintCommand::Enable { subject, reason } => {
            let service = subject.service.as_deref();
            let reason = reason.unwrap_or_default();
            operator.start_maintenance(service, &reason).await?;
            output::line(format_args!("{} is in maintenance", describe(service)))
        }
        MaintCommand::Disable(subject) => {
            let service = subject.service.as_deref();
            operator.end_maintenance(service).await?;
            output::line(format_args!("{} is out of maintenance", describe(service)))
        }
        MaintCommand::List(Format { json: true }) => output::json(&operator.maintenance().await?),
        MaintCommand::List(_) => {
            let row = |it: Maintenance| [describe(it.service_id.as_deref()), it.reason];
            let rows = operator.maintenance().await?.into_iter().map(row);
            let empty_note = "Nothing on this node is in maintenance.";
            output::listing(["WHAT", "REASON"], rows.collect(), empty_note)
        }
    }
}

fn describe(service: Option<&str>) -> String {
    service.map_or("the node".into(), |id| format!("the service {id}"))
}
