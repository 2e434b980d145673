//! A link's channels, by the names that frames carry.

use super::channel::Channel;
use super::frame::ChannelId;

/// The rest of a name counts the uses of its slot, so that a frame on its way to a closed channel
/// does not reach the slot's next one.
const INDEX_BITS: u32 = 20;

#[derive(Default)]
pub struct Table {
    slots: Vec<(ChannelId, Option<Channel>)>,
    free: Vec<usize>,
}

fn index(id: ChannelId) -> usize {
    (id.0 & ((1 << INDEX_BITS) - 1)) as usize
}

impl Table {
    pub fn insert(&mut self, channel: Channel) -> Option<ChannelId> {
        if self.free.is_empty() && self.slots.len() < 1 << INDEX_BITS {
            self.free.push(self.slots.len());
            self.slots.push((ChannelId(self.slots.len() as u32), None));
        }
        let (id, place) = &mut self.slots[self.free.pop()?];
        *id = ChannelId(id.0.wrapping_add(1 << INDEX_BITS));
        *place = Some(channel);
        Some(*id)
    }

    #[inline]
    pub fn get(&mut self, id: ChannelId) -> Option<&mut Channel> {
        let (current, channel) = self.slots.get_mut(index(id))?;
        channel.as_mut().filter(|_| *current == id)
    }

    pub fn remove(&mut self, id: ChannelId) {
        if self.get(id).is_some() {
            self.slots[index(id)].1 = None;
            self.free.push(index(id));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.free.len() == self.slots.len()
    }

    pub fn channels(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.slots.iter_mut().filter_map(|(_, slot)| slot.as_mut())
    }
}
