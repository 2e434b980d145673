//! The end that listens. It works until the client leaves.

use std::io::{self, ErrorKind};

use crate::worker::{Mover, Side, Worker, in_threads};
use crate::{Endpoint, Job, Work, answer};

pub fn run(endpoint: &Endpoint, job: &Job) -> io::Result<()> {
    let calls = Mover::calls_for(job)?;
    let (listener, bound) = endpoint.listen()?;
    answer(&bound)?;
    if job.work == Work::Connections {
        let mut mover = Mover::new(&calls, job, Side::Server);
        return until_client_leaves(|| {
            mover.converse(endpoint.accept(&listener, job)?, job.round_trips)
        });
    }
    let mut team = Worker::team(&calls, job, Side::Server, || {
        let socket = endpoint.accept(&listener, job)?;
        // The client waits for this, which keeps the streams in order and the backlog short.
        socket.send(b"!")?;
        Ok(socket)
    })?;
    drop(listener);
    in_threads(&mut team, |worker| {
        worker.mover.check = job.check;
        until_client_leaves(|| worker.step())
    })
    .map(drop)
}

#[inline]
fn until_client_leaves(mut step: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    loop {
        if let Err(error) = step() {
            return match error.kind() {
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    Ok(())
                }
                _ => Err(error),
            };
        }
    }
}
