// RUN: tilec opt %s -p chain-launches | filecheck %s
// RUN: sed 's/min(%%2, %%17)/mul(%%2, %%L_1)/; s/=213728/=100000/' %s > %t.few
// RUN: tilec opt %t.few -p chain-launches | filecheck %s --check-prefix=FEW
// RUN: sed 's/min(%%2, %%17)/mul(%%2, %%17)/; s/=213728/=100000/' %s > %t.many
// RUN: tilec opt %t.many -p chain-launches | filecheck %s --check-prefix=MANY

// Where two blocks fit a multiprocessor, a few of them start only when the launch before runs, lest they crowd.
// FEW:       sm.drain_stores
// FEW:       tile.stage
// FEW-NEXT:  sm.await_launch
// FEW-NEXT:  sm.launch_next
// MANY:      sm.drain_stores
// MANY:      tile.stage
// MANY-NEXT: sm.launch_next

// The call's first launch waits before it lets the next one start.
// CHECK:       tile.stage
// CHECK-NOT:   sm.launch_next
// CHECK:       sm.await_launch
// CHECK-NEXT:  sm.launch_next

// The weights are fetched before the wait, and `x`, which the call writes, after it.
// CHECK:       sm.launch_next
// CHECK-NEXT:  sm.role kind="producer"
// CHECK-NOT:   sm.fetch %
// CHECK:       sm.fetch_early %{{\w+}}, %w{{.*}} {l2 = "evict_first"}
// CHECK-NOT:   sm.fetch %
// CHECK:       sm.await_launch
// CHECK:       sm.fetch %{{\w+}}, %x starts({{[^)]*}}) axes
// CHECK:       sm.fetch %{{\w+}}, %w {{.*}} done
// CHECK:       sm.role kind="consumer"
// CHECK-NEXT:  sm.await_launch

// A stage that fetches nothing early waits just before it needs what the call writes.
// CHECK:       tile.stage
// CHECK-NEXT:  sm.launch_next
// CHECK-NOT:   tile.load
// CHECK:       tile.map
// CHECK:       sm.await_launch
// CHECK-NEXT:  tile.load %t
builtin.module {
  func.func @layers(%x: !tile.tensor<bf16[8, 128] unit 1 align 16 mappable>, %w: !tile.tensor<bf16["L", 128, 128] unit 2 align 16 mappable>, %L: i64) attributes {names = ["x", "w", "L"], target = "sm_90a"} {
    %0 = tile.constant value="0" : i32
    %1 = tile.constant value="1" : i1
    %2 = tile.constant value="16" : i64
    %3 = tile.constant value="1.0" : f32
    %4 = tile.constant value="0.0" : bf16
    %5 = tile.constant value="1" : i64
    %n_start = tile.constant value="0" : i64
    %6 = tile.constant value="8" : i32
    %7 = tile.constant value="128" : i32
    %8 = tile.constant value="16" : i32
    %9 = tile.constant value="2" : i32
    %10 = tile.constant value="1" : i32
    %11 = tile.constant value="64" : i32
    %12 = tile.constant value="127" : i32
    %L_1 = tile.assume %L low=1 high=268435456 divisor=1 : i64
    %t = tile.temp label="t" : !tile.tensor<bf16[8, 128] unit 1 align 16 mappable>
    tile.stage blocks(%5) label="layers" warps=4 shared_bytes=0 {
      sm.await_launch
      %13 = tile.load %x, %4 starts(%0, %0) steps(%5, %5) lengths(%6, %7) axes=[0, 1] vector=8 : !tile.tile<bf16[8, 128], "t8:16, r8 t16:1">
      %14 = tile.map cast(%13) : !tile.tile<f32[8, 128], "t8:16, r8 t16:1">
      %15 = tile.map sub(%14, %3) : !tile.tile<f32[8, 128], "t8:16, r8 t16:1">
      %16 = tile.map cast(%15) : !tile.tile<bf16[8, 128], "t8:16, r8 t16:1">
      tile.store %x, %16 starts(%0, %0) steps(%5, %5) lengths(%6, %7) axes=[0, 1] vector=8
    }
    %17 = sm.query what="multiprocessors" : i64
    %18 = tile.map min(%2, %17) : i64
    scf.for %l = %n_start to %L_1 step %5 : i64 {
      tile.require %1 message="a grid of tensor-core products may have at most 536870912 iterations"
      %19 = tile.map cast(%l) : i32
      tile.stage blocks(%18) label="layers" warps=4 resident=1 shared_bytes=213728 attributes {unfused = "from layers: `x` is an output, so computing it a second time would save nothing"} {
        %x_1 = sm.channel slots=23 least=2 barriers=212992 offset=0 : !sm.channel<bf16[64, 64] swizzle 128>
        %w_1 = sm.channel slots=23 least=2 barriers=213360 offset=188416 : !sm.channel<bf16[8, 64] swizzle 128>
        %20 = sm.staging offset=211968 : !sm.shared<u8[4, 1, 2, 128] swizzle 128>
        sm.open_channels
        sm.await_launch
        sm.role kind="producer" threads=32 {
          %21 = sm.query what="block" : i64
          %22 = sm.query what="blocks" : i64
          %23 = tile.map cast(%21) : i32
          %24 = tile.assume %23 low=0 high=536870912 divisor=1 : i32
          %25 = tile.map cast(%22) : i32
          scf.for %n2 = %24 to %8 step %25 : i32 {
            %26 = tile.map mul(%n2, %6) : i32
            %n2_start = tile.assume %26 low=0 high=128 divisor=1 : i32
            scf.for %k = %0 to %9 step %10 : i32 {
              %27 = tile.map mul(%k, %11) : i32
              %k_start = tile.assume %27 low=0 high=128 divisor=1 : i32
              sm.fetch %x_1, %x starts(%0, %k_start) axes=[0, 1]
              sm.fetch %w_1, %w starts(%19, %n2_start, %k_start) axes=[1, 2]
            }
          } {grid}
        }
        sm.role kind="consumer" threads=128 {
          %28 = sm.query what="block" : i64
          %29 = sm.query what="blocks" : i64
          %30 = tile.map cast(%28) : i32
          %31 = tile.assume %30 low=0 high=536870912 divisor=1 : i32
          %32 = tile.map cast(%29) : i32
          scf.for %n2_1 = %31 to %8 step %32 : i32 {
            %33 = tile.map mul(%n2_1, %6) : i32
            %n2_start_1 = tile.assume %33 low=0 high=128 divisor=1 : i32
            %acc = tile.constant value="0.0" : !tile.tile<f32[64, 8], "t8:4 r2 t4:32, r2 t4:1">
            %acc_1 = scf.for %k_1 = %0 to %9 step %10 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[64, 8], "t8:4 r2 t4:32, r2 t4:1">) : i32 {
              %34 = sm.take %x_1 : !sm.shared<bf16[64, 64] swizzle 128>
              %35 = sm.take %w_1 : !sm.shared<bf16[8, 64] swizzle 128>
              %acc_3 = sm.mma %34, %35 addend(%acc_2) contracted=[1, 1] : !tile.tile<f32[64, 8], "t8:4 r2 t4:32, r2 t4:1">
              sm.await pending=1
              %36 = tile.map gt(%k_1, %0) {no_wrap} : i1
              sm.release %w_1 when(%36)
              sm.release %x_1 when(%36)
              scf.yield %acc_3 : !tile.tile<f32[64, 8], "t8:4 r2 t4:32, r2 t4:1">
            } {schedule = #tile.schedule<overlap = "accumulating">}
            %acc_4 = sm.await values(%acc_1) pending=0 : !tile.tile<f32[64, 8], "t8:4 r2 t4:32, r2 t4:1">
            sm.release %w_1 when(%1)
            sm.release %x_1 when(%1)
            %37 = tile.map cast(%acc_4) : !tile.tile<bf16[64, 8], "t8:4 r2 t4:32, r2 t4:1">
            sm.store_async %37, %20, %t starts(%0, %n2_start_1) axes=[0, 1]
          } {grid}
          sm.drain_stores %20
        }
      }
      tile.stage blocks(%5) label="layers" warps=4 shared_bytes=0 attributes {unfused = "from layers: `x` is overwritten, so `t` cannot be made again"} {
        sm.await_launch
        %38 = tile.iota axis=0 : !tile.tile<i32[128], "r8 t16:1">
        %39 = tile.map sub(%12, %38) : !tile.tile<i32[128], "r8 t16:1">
        %40 = tile.view %39 axes=[-1, 0] : !tile.tile<i32[1, 128], "-, r8 t16:1">
        %41 = tile.constant value="1" : !tile.tile<bool[1, 128], "-, r8 t16:1">
        %42 = tile.load %t, %4 starts(%0, %40) steps(%5, %5) lengths(%6, %7) mask(%41) axes=[0, -1] vector=1 : !tile.tile<bf16[8, 128], "t8:16, r8 t16:1">
        tile.store %x, %42 starts(%0, %0) steps(%5, %5) lengths(%6, %7) axes=[0, 1] vector=8
      }
    }
    func.return
  }
}
