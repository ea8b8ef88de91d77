//! Transfers of scattered pieces, to and from the region that `coverb serve --publish` has.

use super::work::{Kit, Work};
use crate::serve::PAGES;
use anyhow::{Context, Result, ensure};
use coverb::{Connection, Memory, Op, RemoteRegion, TransferList};

pub struct Scatter<const WRITES: bool> {
    local: Memory,
    region: RemoteRegion,
    list: TransferList,
}

impl<const WRITES: bool> Work for Scatter<WRITES> {
    type Output = Memory;

    fn prepare(kit: &Kit<'_>) -> Result<Self> {
        let (page, count) = (kit.pattern.slice(0), kit.case.pieces);
        let region =
            kit.conn.open_region(PAGES).wait().context("start the server with --publish")?;
        // Every second page, so that none merges with its neighbour.
        let bytes = (2 * count - 1) * page.len();
        ensure!(region.len() >= bytes, "start the server with --publish {bytes} or more");
        let shuffled = |seed| {
            let mut pages = Vec::from_iter((0..count).map(|it| 2 * it));
            fastrand::Rng::with_seed(seed).shuffle(&mut pages);
            pages
        };
        let (local, list) =
            (Memory::alloc(bytes)?, TransferList::pages(shuffled(1), shuffled(2), page.len())?);
        let numbered = || (0..).map(|serial| kit.pattern.slice(serial)).zip(list.iter());
        numbered().try_for_each(|(bytes, (at, ..))| local.copy_in(at, bytes))?;
        kit.conn.write_list(local.clone(), region, &list).wait()?;
        let mut found = vec![0; page.len()];
        list.iter().try_for_each(|(at, ..)| local.copy_in(at, &found))?;
        kit.conn.read_list(local.clone(), region, &list).wait()?;
        for (expected, (at, ..)) in numbered() {
            local.copy_out(at, &mut found)?;
            ensure!(found == expected, "the server's region holds the wrong bytes");
        }
        Ok(Scatter { local, region, list })
    }

    fn start(&mut self, conn: &Connection, _: u64) -> Op<Memory> {
        match WRITES {
            true => conn.write_list(self.local.clone(), self.region, &self.list),
            false => conn.read_list(self.local.clone(), self.region, &self.list),
        }
    }

    fn finish(&mut self, _: u64, _: Memory) -> bool {
        true
    }
}
