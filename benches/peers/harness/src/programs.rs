//! Finds the programs. The peers lie beside the harness; the others are on PATH or under the UCX prefix.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use peer_common::Op;

use crate::options::Options;
use crate::process::{Invocation, Process};
use crate::trial::{Gap, Program, Trial};

pub const LAYOUT_CHECK: &str = "layout-check";

pub struct Programs {
    pub harness: PathBuf,
    pub coverb: PathBuf,
    ucx: Option<PathBuf>,
}

impl Programs {
    pub fn find(options: &Options) -> Result<Self> {
        let coverb = which::which(&options.coverb)
            .with_context(|| format!("cannot run {}", options.coverb.display()))?;
        let in_prefix = options
            .ucx_prefix
            .as_ref()
            .and_then(|prefix| which::which(prefix.join("bin/ucx_perftest")).ok());
        let ucx = in_prefix
            .or_else(|| which::which("ucx_perftest").ok())
            .map(|path| path.canonicalize())
            .transpose()?;
        Ok(Self { harness: std::env::current_exe()?, coverb: coverb.canonicalize()?, ucx })
    }

    pub fn path(&self, trial: &Trial) -> Result<PathBuf, Gap> {
        let on_path = |name: &str| {
            which::which(name).map_err(|_| Gap::Missing(format!("{name} is not on PATH")))
        };
        match trial.program {
            Program::Coverb => Ok(self.coverb.clone()),
            Program::Ucx | Program::UcxCopying => self
                .ucx
                .clone()
                .ok_or(Gap::Missing("ucx_perftest is not on PATH or in UCX_PREFIX".into())),
            Program::Nixl | Program::Mooncake => {
                Some(self.harness.with_file_name("engines/engines.py"))
                    .filter(|it| it.exists())
                    .ok_or(Gap::Missing("the engines are not installed".into()))
            }
            Program::Cmtime => on_path("cmtime"),
            Program::Perftest => {
                let verb = match trial.op {
                    Op::Write => "write",
                    Op::Read => "read",
                    _ => "send",
                };
                on_path(&format!("ib_{verb}_{}", if trial.depth == 1 { "lat" } else { "bw" }))
            }
            peer => self.built(peer.package().expect("the others are built here")),
        }
    }

    pub fn ucx_prefix(&self) -> Option<&Path> {
        self.ucx.as_ref()?.parent()?.parent()
    }

    pub fn ucx_version(&self) -> Option<String> {
        let about = Invocation::new(&self.ucx.as_ref()?.with_file_name("ucx_info")).arg("-v");
        let output = Process::run(&about).map(|ended| ended.stdout).unwrap_or_default();
        Some(crate::parse::ucx_version(&output).unwrap_or("of unknown version").to_owned())
    }

    /// Runs the cross-check of the verbs bindings, and gives its verdict.
    pub fn check_layouts(&self) -> Result<String, Gap> {
        Ok(Process::run(&Invocation::new(&self.built(LAYOUT_CHECK)?))?.stdout.trim().to_owned())
    }

    fn built(&self, name: &str) -> Result<PathBuf, Gap> {
        which::which(self.harness.with_file_name(name))
            .map_err(|_| Gap::Missing(format!("{name} was not built")))
    }
}
