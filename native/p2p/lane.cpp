#include "p2p/lane.h"

#include "base/spinner.h"
#include "base/thread.h"
#include "base/timer.h"

namespace shoal::p2p {
namespace {

using namespace std::chrono_literals;

// Long enough for a peer's next request, if that comes from a loop.
constexpr Duration kSpin = 100us;
constexpr Duration kVisitGap = 50us;
// Bounds the delay of a request that comes just as the visits end.
constexpr Duration kNap = 250us;
constexpr int kRoundsOfAVisit = 3;

}  // namespace

Lane::Lane(Commons& commons, size_t index, std::vector<std::unique_ptr<Link>> links, Lane* first,
           bool crowded)
    : desk_{commons}, index_(index), links_(std::move(links)), first_(first), crowded_(crowded) {
  thread_ = start_thread("shoal-transfer", [this] { serve(); });
}

void Lane::stop() {
  if (!thread_.joinable()) return;
  {
    std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  desk_.bell->ring();
  thread_.join();
}

Link* Lane::link_named(std::string_view name) const {
  const auto found = std::ranges::find(links_, name, &Link::name);
  return found == links_.end() ? nullptr : found->get();
}

Link* Lane::one_sided_link() const {
  const auto found = std::ranges::find_if(links_, &Link::one_sided);
  return found == links_.end() ? nullptr : found->get();
}

bool Lane::lends_on_this_host() const {
  return std::ranges::any_of(contacts_, [](const auto& entry) {
    return entry.second.server.lends() && !entry.second.line.link.one_sided();
  });
}

void Lane::abandon(const Error& error) {
  take_posts();
  for (auto& [peer, contact] : contacts_) {
    contact.client.cancel(nullptr, error);
    contact.line.link.remove_peer(*peer);
    while (contact.client.advance(false)) {
    }
  }
}

// ---- Callers

void Lane::post(Client::Errand errand) {
  {
    std::lock_guard lock(posts_mutex_);
    is_loaded_ = is_loaded_ || !errand.is_notification;
    posts_.push_back(std::move(errand));
    has_posts_ = true;
  }
  desk_.bell->ring();
}

void Lane::run(Client::Errand errand) {
  visit([&] { add(std::move(errand)); });
}

bool Lane::help() {
  if (is_loaded_) return false;
  visit([&] { poll(); });
  last_visit_.store(Clock::now(), std::memory_order_relaxed);
  return true;
}

void Lane::hand_over() {
  last_visit_ = Time();
  if (state_ == State::napping) desk_.bell->ring();
}

void Lane::connect(const std::shared_ptr<Remote>& remote) {
  visit([&] { contact_of(remote); });
}

void Lane::cancel(const Remote* remote, const Error& error) {
  visit([&] {
    take_posts();
    for (auto& [peer, contact] : contacts_) contact.client.cancel(remote, error);
  });
}

void Lane::drop_cancelled() {
  visit([&] {
    for (auto& [peer, contact] : contacts_) contact.client.drop_cancelled();
  });
}

void Lane::recall() {
  visit([&] {
    for (auto& [peer, contact] : contacts_) contact.server.recall();
  });
}

bool Lane::is_drained() {
  std::lock_guard lock(mutex_);
  return !has_posts_ && std::ranges::none_of(links_, &Link::busy) &&
         std::ranges::all_of(contacts_, [](const auto& entry) {
           const Contact& contact = entry.second;
           return contact.client.is_idle() && contact.server.is_idle() && !contact.server.lends();
         });
}

// Makes sure that the thread goes on with what a visit leaves behind.
void Lane::leave() {
  bool has_more = true;
  for (int round = 0; has_more && round < kRoundsOfAVisit; ++round) has_more = work();
  if (state_ == State::working) return;
  if (has_more || is_loaded_ || (state_ == State::asleep && (deadline() < wakes_at_ || !arm())))
    desk_.bell->ring();
}

// ---- One round of work

Contact& Lane::contact_of(Link& link, std::shared_ptr<Peer> peer) {
  return contacts_.try_emplace(peer.get(), desk_, link, peer).first->second;
}

Contact& Lane::contact_of(const std::shared_ptr<Remote>& remote) {
  Link& link = *link_named(remote->link);
  Contact& contact = contact_of(link, link.add_peer(remote->lanes[index_ % remote->lanes.size()]));
  contact.use_for(remote);
  return contact;
}

void Lane::add(Client::Errand errand) {
  Job& job = *errand.job;
  if (!errand.is_notification && job.remote->is_removed) job.cancel(removed(*job.remote));
  if (!errand.is_notification && !job.has_more()) return;
  if (errand.is_notification && job.is_cancelled()) return job.end();
  try {
    contact_of(job.remote).client.add(errand);
  } catch (const Error& error) {
    job.fail(error);
    if (errand.is_notification) job.end();
  }
}

bool Lane::take_posts() {
  if (!has_posts_) return false;
  std::unique_lock lock(posts_mutex_);
  has_posts_ = false;
  std::vector<Client::Errand> posts = std::exchange(posts_, {});
  lock.unlock();
  for (Client::Errand& errand : posts) add(std::move(errand));
  return true;
}

bool Lane::poll() {
  bool moved = false;
  for (const std::unique_ptr<Link>& link : links_) {
    if (state_ == State::asleep) link->end_sleep();
    try {
      moved |= link->poll(events_);
    } catch (const std::exception& problem) {
      const Error error(Fault::system,
                        "the " + std::string(link->name()) + " link failed: " + problem.what());
      for (auto& [peer, contact] : contacts_) contact.client.cancel(nullptr, error);
    }
    for (const Event& event : events_) {
      Contact& contact = contact_of(*link, event.peer);
      event.kind == Event::Kind::note ? contact.on_note(event.note) : contact.on_lost();
    }
    events_.clear();
  }
  return moved;
}

bool Lane::work() {
  bool moved = take_posts(), is_loaded = false;
  std::vector<Client::Errand> orphans;
  for (auto next = contacts_.begin(); next != contacts_.end();) {
    Contact& contact = next->second;
    if (contact.has_parted()) std::ranges::move(contact.client.take_waiting(), std::back_inserter(orphans));
    moved |= contact.advance();
    is_loaded |= contact.client.is_loaded() || contact.server.is_loaded();
    next = contact.has_ended() ? contacts_.erase(next) : std::next(next);
  }
  for (Client::Errand& errand : orphans) add(std::move(errand));
  for (std::shared_ptr<Job>& job : desk_.to_notify) first_ ? first_->post({job, true}) : add({job, true});
  moved |= !orphans.empty() || !desk_.to_notify.empty();
  desk_.to_notify.clear();
  for (const std::unique_ptr<Link>& link : links_) moved |= link->flush();
  // Only now, so that the sender has its answer even if the receiver exits at the news.
  if (!desk_.notifications.empty()) {
    desk_.commons.tray.add(desk_.notifications);
    desk_.commons.news.announce();
  }
  if (is_loaded != is_loaded_ && !has_posts_) is_loaded_ = is_loaded;
  return moved;
}

// ---- The thread

bool Lane::is_visited() const {
  return !is_loaded_ && Clock::now() - last_visit_.load(std::memory_order_relaxed) < kVisitGap;
}

void Lane::serve() {
  std::lock_guard lock(mutex_);
  while (!is_stopping_) {
    Spinner spinner(kSpin, crowded_);
    while (!is_stopping_) {
      if (poll() | work()) {
        spinner.reset();
      } else if (is_visited() || !spinner.keep_polling()) {
        break;
      }
      mutex_.let_others_in();
    }
    if (!is_stopping_) is_visited() ? nap() : sleep();
  }
}

void Lane::nap() {
  state_ = State::napping;
  mutex_.unlock();
  pollfd bell{desk_.bell->number(), POLLIN, 0};
  while (poll_for({&bell, 1}, kNap) == 0 && is_visited()) {
  }
  if (bell.revents) desk_.bell->clear();
  mutex_.lock();
  state_ = State::working;
}

bool Lane::arm() {
  return std::ranges::all_of(links_, [](const auto& link) { return link->prepare_sleep(true); });
}

Time Lane::deadline() const {
  Time first = Time::max();
  for (const auto& [peer, contact] : contacts_) first = std::min(first, contact.deadline());
  return first;
}

void Lane::sleep() {
  if (arm()) {
    std::vector<pollfd> descriptors{{desk_.bell->number(), POLLIN, 0}};
    for (const std::unique_ptr<Link>& link : links_) descriptors.push_back({link->descriptor(), POLLIN, 0});
    const Duration most = std::min<Duration>((wakes_at_ = deadline()) - Clock::now(), 24h);
    state_ = State::asleep;
    mutex_.unlock();
    poll_for(descriptors, most);
    if (descriptors[0].revents) desk_.bell->clear();
    mutex_.lock();
    state_ = State::working;
  } else {
    mutex_.let_others_in();
  }
  for (const std::unique_ptr<Link>& link : links_) link->end_sleep();
}

}  // namespace shoal::p2p
