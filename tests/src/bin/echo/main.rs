//! An echo server, and a client that checks every byte and takes orders on its input.
//!
//! `echo serve ADDRESS` and `echo drive ADDRESS`. The client answers each order with one line.

mod client;
mod server;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    match &arguments[1..] {
        [mode, address] if mode == "serve" => Ok(server::serve(address.parse()?)?),
        [mode, address] if mode == "drive" => client::obey(address.parse()?),
        _ => Err("usage: echo serve|drive ADDRESS".into()),
    }
}
