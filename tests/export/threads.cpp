// Eight threads in two contexts launch at once, from C++. Each also fails once, and must keep its own message.

#include <atomic>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include <cuda.h>

#include "rows.h"

extern "C" void mock_enter(unsigned long long id, int capability, int shared_bytes);
extern "C" int mock_modules, mock_launches;

int main() {
    static float x[64], y[64];
    std::atomic<int> waiting(8), failed(0), wrong(0);
    std::vector<std::thread> threads;
    for (int i = 1; i <= 8; i++)
        threads.emplace_back([&, i] {
            CUstream stream = nullptr;
            mock_enter(1 + i % 2, 90, 227 * 1024);
            for (waiting--; waiting > 0;) std::this_thread::yield();
            for (int n = 0; n < 100; n++) wrong += rows_softmax_launch(x, y, 2, 32, nullptr, 0, stream) != TILEC_SUCCESS;
            wrong += rows_softmax_launch(x, y, -i, 32, nullptr, 0, stream) != TILEC_ERROR_ARGUMENT;
            for (failed++; failed < 8;) std::this_thread::yield();
            wrong += rows_last_error() != "the size M cannot be negative: " + std::to_string(-i);
        });
    for (auto &thread : threads) thread.join();
    std::printf("%d wrong, %d modules, %d launches\n", wrong.load(), mock_modules, mock_launches);
}
