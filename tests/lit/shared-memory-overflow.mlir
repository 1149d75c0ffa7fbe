// RUN: not tilec opt %s -p plan-shared-memory 2>&1 | filecheck %s

// CHECK:      needs 262176 bytes of shared memory, and sm_90a has 232448
// CHECK-NEXT: 262144 bytes: 2 × bf16[256, 256], line 5
func.func @too_large() attributes {names = []} {
  tile.stage label="too_large" warps=8 {
    %a = sm.channel slots=8 least=2 : !sm.channel<bf16[256, 256] swizzle 128> loc("k.tile":5:1)
  }
  func.return
}
