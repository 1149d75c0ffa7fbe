// RUN: tilec opt %s -p hoist-gathers | filecheck %s

// The rows' offsets are made before the loop, and the shift that the loop adds stays a scalar.
// CHECK-LABEL: func.func @shifted(
// CHECK:       sm.stride %a axis=0
// CHECK:       scf.for {{.*}} iter_args(%acc
// CHECK-NOT:   sm.stride
// CHECK:       sm.copy
!f32_128x256 = !tile.tile<f32[128, 256], "t8:4 r2 t8:32, r2 t4:1 r32">
func.func @shifted(%a: !tile.tensor<bf16["R", "K"] unit 1 align 16 mappable>, %rows: !tile.tensor<i32["M"] unit 0 align 16 mappable>, %b: !tile.tensor<bf16[3, "K", "N"] unit 2 align 16 mappable>, %c: !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>, %R: i64, %K: i64, %M: i64, %N: i64) attributes {names = ["a", "rows", "b", "c", "R", "K", "M", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c3 = tile.constant value="3" : i64
  %c1 = tile.constant value="1" : i64
  %zero_i32 = tile.constant value="0" : i32
  %c128 = tile.constant value="128" : i64
  %c256 = tile.constant value="256" : i64
  %c64 = tile.constant value="64" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %R_1 = tile.assume %R low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c128) : i64
  %1 = tile.map cdiv(%N_1, %c256) : i64
  %2 = tile.map cdiv(%K_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%0, %1) : i64
  %4 = tile.map min(%3, %sms) : i64
  %5 = tile.map min(%3, %most_blocks) : i64
  %6 = tile.map mul(%c3, %2) : i64
  tile.stage blocks(%4) label="shifted" warps=8 resident=1 {
    %a_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[128, 64] swizzle 128>
    %b_1 = sm.channel slots=1 least=1 : !sm.channel<bf16[64, 256] swizzle 128>
    sm.open_channels
    sm.await_launch
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %7 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    scf.for %8 = %7 to %5 step %blocks : i64 {
      %m = tile.map urem(%8, %0) : i64
      %n = tile.map udiv(%8, %0) : i64
      %9 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %9 low=0 high=268435456 divisor=1 : i64
      %10 = tile.map add(%m_start, %c128) : i64
      %m_stop = tile.map min(%10, %M_1) : i64
      %11 = tile.map sub(%m_stop, %m_start) : i64
      %m_length = tile.assume %11 low=1 high=128 divisor=1 : i64
      %12 = tile.map mul(%n, %c256) : i64
      %n_start = tile.assume %12 low=0 high=268435456 divisor=1 : i64
      %13 = tile.map add(%n_start, %c256) : i64
      %n_stop = tile.map min(%13, %N_1) : i64
      %14 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %14 low=1 high=256 divisor=1 : i64
      %rows_tile = tile.load %rows, %zero_i32 starts(%m_start) steps(%c1) lengths(%m_length) axes=[0] vector=1 : !tile.tile<i32[128], "t32:8 r4">
      %15 = tile.map cast(%rows_tile) : !tile.tile<i64[128], "t32:8 r4">
      %16 = tile.map cast(%n_start) : i32
      %acc = tile.constant value="0.0" : !f32_128x256
      %acc_1 = scf.for %17 = %c0 to %6 step %c1 iter_args(%acc_2 = %acc) -> (!f32_128x256) : i64 {
        %18 = tile.map udiv(%17, %2) : i64
        %r = tile.map min(%18, %c3) : i64
        %k = tile.map urem(%17, %2) : i64
        %19 = tile.map add(%15, %r) : !tile.tile<i64[128], "t32:8 r4">
        %20 = tile.view %19 axes=[0, -1] : !tile.tile<i64[128, 1], "t32:8 r4, -">
        %21 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %21 low=0 high=268435456 divisor=1 : i64
        %22 = tile.map add(%k_start, %c64) : i64
        %k_stop = tile.map min(%22, %K_1) : i64
        %23 = tile.map sub(%k_stop, %k_start) : i64
        %k_length = tile.assume %23 low=1 high=64 divisor=1 : i64
        sm.acquire %a_1
        %24 = tile.map ge(%20, %c0) : !tile.tile<bool[128, 1], "t32:8 r4, -">
        %25 = tile.map lt(%20, %R_1) : !tile.tile<bool[128, 1], "t32:8 r4, -">
        %26 = tile.map and(%24, %25) : !tile.tile<bool[128, 1], "t32:8 r4, -">
        %27 = tile.map sub(%K_1, %k_start) : i64
        %28 = tile.map max(%27, %c0) : i64
        %29 = tile.map min(%k_length, %28) : i64
        %30 = tile.constant value="0.0" : !tile.tile<bf16[128, 64], "t32:8 r4, r8 t8:1">
        sm.copy %a_1, %a, %30 starts(%20, %k_start) steps(%c1, %c1) lengths(%m_length, %29) mask(%26) axes=[-1, 1] vector=8
        %a_slot = sm.take %a_1 : !sm.shared<bf16[128, 64] swizzle 128>
        %31 = tile.map cast(%r) : i32
        %32 = tile.map cast(%k_start) : i32
        sm.fetch %b_1, %b starts(%31, %32, %16) axes=[1, 2]
        %b_slot = sm.take %b_1 : !sm.shared<bf16[64, 256] swizzle 128>
        %33 = sm.mma %a_slot, %b_slot addend(%acc_2) contracted=[1, 0] : !f32_128x256
        %acc_3 = sm.await values(%33) pending=0 : !f32_128x256
        sm.release %b_1
        sm.release %a_1
        scf.yield %acc_3 : !f32_128x256
      }
      tile.store %c, %acc_1 starts(%m_start, %n_start) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] vector=2
    } {grid}
  }
  func.return
}
