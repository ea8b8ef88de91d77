//! Copies a file over a byte stream, with a progress bar. The receiver answers with the checksum of
//! what it stored, and the sender compares it with its own.
//!
//!     cargo run --release --example file_copy -- SOURCE TARGET [rdma://ADDRESS:0]

use coverb::{Connection, Server, Stream};
use indicatif::{ProgressBar, ProgressStyle};
use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};

const COPY: u32 = 1;
const BLOCK_BYTES: u64 = 4 << 20;

fn checksum(path: &str) -> io::Result<u32> {
    let (mut file, mut hasher, mut block) =
        (File::open(path)?, crc32fast::Hasher::new(), [0; 8192]);
    loop {
        match file.read(&mut block)? {
            0 => return Ok(hasher.finalize()),
            count => hasher.update(&block[..count]),
        }
    }
}

fn receive(mut stream: Stream, target: &str) -> coverb::Result<()> {
    io::copy(&mut stream, &mut File::create(target)?)?;
    stream.write_all(&checksum(target)?.to_le_bytes())?;
    stream.close().wait()
}

/// Returns the receiver's checksum.
fn send(conn: &Connection, mut source: File, bar: &ProgressBar) -> coverb::Result<u32> {
    let mut stream = conn.open_stream(COPY).wait()?;
    loop {
        let mut block = Vec::new();
        if (&mut source).take(BLOCK_BYTES).read_to_end(&mut block)? == 0 {
            break;
        }
        let (bar, start) = (bar.clone(), bar.position());
        stream.post_write(block).on_progress(move |done| bar.set_position(start + done)).wait()?;
    }
    // A half-close: the receiver reads the end of the file, and can still answer.
    stream.finish().wait()?;
    let mut answer = [0; 4];
    stream.read_exact(&mut answer)?;
    stream.close().wait()?;
    Ok(u32::from_le_bytes(answer))
}

fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let mut arguments = std::env::args().skip(1);
    let (source, target) =
        arguments.next().zip(arguments.next()).ok_or("usage: file_copy SOURCE TARGET [ADDRESS]")?;
    let address = arguments.next().unwrap_or(format!("shm://copy-{}", std::process::id()));
    let file = File::open(&source)?;
    if std::fs::exists(&target)? {
        return Err(format!("{target} exists already").into());
    }

    let server = Server::builder()
        .register_stream_func(COPY, move |stream| {
            // Files block, so the stream moves off the receiver thread.
            let target = target.clone();
            std::thread::spawn(move || {
                if let Err(error) = receive(stream.clone(), &target) {
                    stream.abort(coverb::Status::new(1, error.to_string()));
                }
            });
            Ok(())
        })
        .listen(address)?;

    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let bar = ProgressBar::new(file.metadata()?.len()).with_style(style);
    let theirs = send(&coverb::connect(server.local_addr())?, file, &bar)?;
    bar.finish();
    let ours = checksum(&source)?;
    if ours != theirs {
        return Err(format!("the checksums differ: {ours:08x} here, {theirs:08x} there").into());
    }
    println!("copied {} bytes; both checksums are {ours:08x}", bar.position());
    Ok(())
}
