//! Has the standard service at the given address echo a request, and then stop.

const ECHO: u32 = 2;
const SHUTDOWN: u32 = 5;

fn main() -> coverb::Result<()> {
    let conn = coverb::connect(std::env::args().nth(1).expect("an address"))?;
    assert_eq!(conn.call(ECHO, "hello").wait()?, "hello");
    conn.call(SHUTDOWN, "").wait().map(drop)
}
