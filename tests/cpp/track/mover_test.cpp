// The scratch file and the thread that fills it.
#include "finegrad/track/offload/mover.h"

#include <gmock/gmock.h>

#include <list>
#include <random>
#include <thread>

#include "finegrad/tensor/error.h"

namespace finegrad::track {
namespace {

using Bytes = std::vector<std::byte>;

TEST(ScratchFile, LendsFreedSpaceAgain) {
  ScratchFile file(testing::TempDir());
  for (const int64_t offset : {0, 10, 20, 30}) ASSERT_EQ(file.reserve(10), offset);
  file.release(0, 10);
  file.release(20, 10);
  file.release(10, 10);
  EXPECT_EQ(file.reserve(25), 0);
  EXPECT_EQ(file.reserve(10), 40);
  file.release(30, 10);
  file.release(40, 10);
  EXPECT_EQ(file.reserve(100), 25);
}

TEST(ScratchFile, NamesTheDirectoryThatItCannotUse) {
  const std::string missing = testing::TempDir() + "/no/such/folder";
  EXPECT_THAT([&] { ScratchFile file(missing); },
              testing::ThrowsMessage<Error>(testing::HasSubstr(missing + ": No such file")));
}

TEST(Mover, WritesWithoutBeingWaitedFor) {
  Bytes bytes(1000);
  const Parcel parcel(std::make_shared<Mover>(testing::TempDir()), bytes);
  for (int i = 0; i < 60'000 && !parcel.is_done(); ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT_TRUE(parcel.is_done());
}

TEST(Mover, GivesBackEachParcelsBytesWhileOthersComeAndGo) {
  const auto mover = std::make_shared<Mover>(testing::TempDir());
  struct Sent {
    Sent(const std::shared_ptr<Mover>& mover, size_t size, int value)
        : bytes(size, static_cast<std::byte>(value)), parcel(mover, bytes) {}
    Bytes bytes;
    Parcel parcel;
  };
  std::mt19937 random(0);
  std::list<Sent> away;
  for (int turn = 0; turn < 1000; ++turn) {
    away.emplace_back(mover, 1 + random() % 20'000, turn);
    if (away.size() < 20) continue;
    const auto chosen = std::next(away.begin(), static_cast<int>(random() % away.size()));
    if (turn % 3 != 0) {
      Bytes back(chosen->bytes.size());
      chosen->parcel.fetch(back.data());
      chosen->parcel.wait();
      ASSERT_TRUE(back == chosen->bytes);
    }
    away.erase(chosen);
  }
}

}  // namespace
}  // namespace finegrad::track
