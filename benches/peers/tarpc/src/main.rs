//! Echo over tarpc: bincode on TCP without Nagle's delay, and `Bytes`, which serde copies in one piece.

use anyhow::Result;
use bytes::Bytes;
use futures::StreamExt;
use peer_common::{Bench, Common, Payload, Report, runtime};
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::tokio_util::codec::LengthDelimitedCodec;
use tarpc::{client, context, serde_transport};
use tokio::net::{TcpListener, TcpStream};

#[tarpc::service]
trait Echo {
    async fn echo(data: Bytes) -> Bytes;
}

#[derive(Clone)]
struct Server;

impl Echo for Server {
    async fn echo(self, _: context::Context, data: Bytes) -> Bytes {
        data
    }
}

type Framed = tarpc::tokio_util::codec::Framed<TcpStream, LengthDelimitedCodec>;

fn framed(stream: TcpStream, flags: &Common) -> Result<Framed> {
    stream.set_nodelay(true)?;
    Ok(LengthDelimitedCodec::builder().max_frame_length(flags.max_message_size).new_framed(stream))
}

fn serve(flags: &Common) -> Result<()> {
    runtime::block_on(flags, async {
        let listener = TcpListener::bind(flags.place("tcp")?).await?;
        peer_common::announce("tcp", listener.local_addr()?);
        loop {
            let transport = serde_transport::new(
                framed(listener.accept().await?.0, flags)?,
                Bincode::default(),
            );
            let calls = BaseChannel::with_defaults(transport).execute(Server.serve());
            tokio::spawn(calls.for_each(|call| async {
                tokio::spawn(call);
            }));
        }
    })
}

fn bench(flags: &Bench) -> Result<Report> {
    runtime::block_on(&flags.common, async {
        let stream = TcpStream::connect(flags.echo_place("tcp")?).await?;
        let transport = serde_transport::new(framed(stream, &flags.common)?, Bincode::default());
        let mut config = client::Config::default();
        config.max_in_flight_requests = config.max_in_flight_requests.max(flags.depth.get());
        config.pending_request_buffer = config.pending_request_buffer.max(flags.depth.get());
        let client = EchoClient::new(config, transport).spawn();
        let payload = Payload::new(flags.size);
        let request = Bytes::copy_from_slice(payload.bytes());
        runtime::drive(flags, || async {
            Ok(payload.matches(&client.echo(context::current(), request.clone()).await?))
        })
        .await
    })
}

fn main() -> Result<()> {
    peer_common::main(serve, bench)
}
